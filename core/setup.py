"""Installs the runner alone: `pip install ./core`.

It is the package of ../setup.cfg, with the same name, files and extras. But it leaves out each requirement that is also
in an extra, such as TensorFlow and Atari.
"""

from pathlib import Path

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

config = read_configuration(Path(__file__).resolve().parents[1] / "setup.cfg")
metadata, options = config["metadata"], config["options"]

optional = {requirement for extra in options["extras_require"].values() for requirement in extra}
options["install_requires"] = [each for each in options["install_requires"] if each not in optional]
setup(**metadata, **options, package_dir={"": ".."})
