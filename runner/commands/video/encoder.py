"""Turns frames into an MP4 or a GIF, with the ffmpeg that imageio-ffmpeg bundles."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import imageio_ffmpeg
from PIL import Image

from runner.system.errors import DiskError

# The shortest delay that viewers honour in a GIF is two hundredths of a second.
_MAX_FRAMES_PER_SECOND = 50
# Settings that browsers, phones and slide shows can all play.
_H264 = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart"
_OUTPUTS = {
    ".mp4": f"{_H264} video.mp4",
    # Two passes through a lossless file, since a single pass would hold every frame in memory until it has the palette.
    ".gif": "-c:v libx264rgb -preset ultrafast -qp 0 frames.nut -vf palettegen -update 1 palette.png",
}
SUFFIXES = tuple(_OUTPUTS)
_GIF_PASS = "-i frames.nut -i palette.png -lavfi paletteuse=dither=none:diff_mode=rectangle video.gif"


class Encoder:
    """Works in a hidden folder beside `path`, so that an older video stays until the new one is whole."""

    def __init__(self, path: Path, size: tuple[int, int], frames_per_second: float) -> None:
        self.frames_per_second = min(frames_per_second, _MAX_FRAMES_PER_SECOND)
        self._path, self._suffix = path, path.suffix.lower()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix=".tmp-", dir=path.parent, ignore_cleanup_errors=True)
        except OSError as error:
            raise self._failure(str(error.strerror)) from None
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {self.frames_per_second} -i -"
        self._start(f"{source} {_OUTPUTS[self._suffix]}")

    def add(self, frame: Image.Image) -> None:
        assert self._ffmpeg.stdin
        try:
            self._ffmpeg.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self._wait()
            raise

    def finish(self) -> None:
        self._wait()
        if self._suffix == ".gif":
            self._start(_GIF_PASS)
            self._wait()
        try:
            os.replace(Path(self._scratch.name, f"video{self._suffix}"), self._path)
        except OSError as error:
            raise self._failure(str(error.strerror)) from None

    def close(self) -> None:
        self._ffmpeg.kill()
        with contextlib.suppress(ValueError):  # Its pipes are closed already.
            self._ffmpeg.communicate()
        self._scratch.cleanup()

    def _start(self, arguments: str) -> None:
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-xerror", *arguments.split()]
        self._ffmpeg = subprocess.Popen(command, cwd=self._scratch.name, stdin=subprocess.PIPE, stderr=subprocess.PIPE)

    def _wait(self) -> None:
        complaints = self._ffmpeg.communicate()[1].decode(errors="replace").strip()
        if self._ffmpeg.returncode:
            raise self._failure(complaints or f"ffmpeg ended with status {self._ffmpeg.returncode}")

    def _failure(self, why: str) -> DiskError:
        return DiskError(f"Cannot write {self._path}: {why}.\nCheck the disk's space and permissions.")
