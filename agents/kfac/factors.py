"""Kronecker factors: their running averages, their eigendecompositions, and solving with a pair of them."""

import numpy as np
import tensorflow as tf


class Factor:
    """A symmetric matrix that is averaged often and decomposed rarely. It starts as the identity.

    If it is more than twice as wide as `rank`, only the `rank` leading eigenpairs are kept, and the other
    eigenvalues are replaced by their mean, `rest`. The cost of a full decomposition is cubic in the width, and
    the Atari network has a factor 3,137 wide.
    """

    def __init__(self, size: int, rank: int) -> None:
        kept = _kept(size, rank)
        self.is_truncated = kept < size
        self.average = tf.Variable(np.eye(size, dtype=np.float32))
        self.vectors = tf.Variable(_cosine_basis(size, kept).astype(np.float32))
        self.values = tf.Variable(np.ones(kept, np.float32))
        self.rest = tf.Variable(1.0)
        self.variables = {"average": self.average, "vectors": self.vectors, "values": self.values, "rest": self.rest}

    @staticmethod
    def bytes_needed(size: int, rank: int) -> int:
        """The memory for four copies of the average and the eigenvectors, to cover working copies and a checkpoint."""
        return 4 * size * (size * tf.float32.size + _kept(size, rank) * tf.float64.size)

    def blend(self, estimate: tf.Tensor, weight: tf.Tensor) -> None:
        # The fused kernel works in place: average -= weight * (average - estimate).
        tf.raw_ops.ResourceApplyGradientDescent(var=self.average.handle, alpha=weight, delta=self.average - estimate)

    def decompose(self) -> None:
        if not self.is_truncated:
            values, vectors = _eigenpairs(self.average)
        else:
            # One step of subspace iteration from the last basis, since the average moves slowly.
            basis, _ = tf.linalg.qr(self.average @ self.vectors)
            values, rotation = _eigenpairs(tf.matmul(basis, self.average @ basis, transpose_a=True))
            vectors = basis @ rotation
            size, kept = basis.shape
            self.rest.assign(tf.nn.relu(tf.linalg.trace(self.average) - tf.reduce_sum(values)) / (size - kept))
        self.values.assign(values)
        self.vectors.assign(vectors)


def solve(inputs: Factor, outputs: Factor, matrix: tf.Tensor, damping: float) -> tf.Tensor:
    """Solves `inputs @ X @ outputs + damping * X = matrix` for X, using the latest decompositions."""

    def solve_rows(rows: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """Solves for rows in whose directions the input factor has the eigenvalue `scale`."""
        gains = 1 / (scale * outputs.values + damping)
        if not outputs.is_truncated:
            return tf.matmul((rows @ outputs.vectors) * gains, outputs.vectors, transpose_b=True)
        rest = 1 / (scale * outputs.rest + damping)
        return rows * rest + tf.matmul((rows @ outputs.vectors) * (gains - rest), outputs.vectors, transpose_b=True)

    rotated = tf.matmul(inputs.vectors, matrix, transpose_a=True)
    leading = solve_rows(rotated, inputs.values[:, None])
    if not inputs.is_truncated:
        return inputs.vectors @ leading
    # Solve as if every eigenvalue were `rest`, then correct the leading directions.
    return solve_rows(matrix, inputs.rest) + inputs.vectors @ (leading - solve_rows(rotated, inputs.rest))


def _kept(size: int, rank: int) -> int:
    return rank if size > 2 * rank else size


def _eigenpairs(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Eigenvalues and eigenvectors, largest first.

    Eigenvalues are clipped at zero: rounding can make those of a singular factor negative, which would undo damping.
    """
    values, vectors = tf.linalg.eigh(tf.cast(matrix, tf.float64))
    return tf.nn.relu(tf.cast(values[::-1], tf.float32)), tf.cast(vectors[:, ::-1], tf.float32)


def _cosine_basis(size: int, count: int) -> np.ndarray:
    """Orthonormal columns that each involve every unit, so that subspace iteration from them misses no unit."""
    waves = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(count) + 0.5))
    return waves * np.sqrt(2 / size)
