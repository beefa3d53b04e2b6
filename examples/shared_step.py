"""Several processes share one forward and one backward step through Batch, Unbatch and UnbatchGrad.

    batchloom serve &
    python examples/shared_step.py

Each process has a few rows `x` and a loss of its own on `tanh(x @ WEIGHTS)`. Whichever joins the batch last is its
leader and does the arithmetic for all. The others run the very same code, on tensors with no rows.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from batchloom_client import BatchloomError, Client

Matrix = NDArray[np.float64]
WEIGHTS = np.random.default_rng(0).standard_normal((5, 3))
ROWS = (1, 3, 2, 4)


class Gradients(NamedTuple):
    of_input: Matrix
    of_weights: Matrix


def forward(x: Matrix) -> Matrix:
    return np.tanh(x @ WEIGHTS)


def backward(x: Matrix, y: Matrix, y_grad: Matrix) -> Gradients:
    inner = y_grad * (1 - y**2)
    return Gradients(inner @ WEIGHTS.T, x.T @ inner)


def loss_gradient(y: Matrix) -> Matrix:
    return 2 * (y - 0.5)


def batched_step(target: str, x: Matrix) -> tuple[Gradients, int]:
    """This caller's gradients, and the rows that it computed. The weights' gradient is zero except in a leader."""
    with Client(target) as client:
        batch = client.batch([x], shared_name="step", allowed_batch_sizes=[4, 8, 16], batch_timeout_micros=500_000)
        (batched_x,), index, own_id = batch.batched_tensors, batch.batch_index, batch.id
        batched_y = forward(batched_x)
        y = client.unbatch(batched_y, index, own_id, shared_name="step")

        y_grad = client.unbatch_grad(batched_y, index, loss_gradient(y), own_id, shared_name="step")
        # UnbatchGrad has no rows for the padding. Zeros there keep the padding out of the weights' gradient.
        y_grad = np.pad(y_grad, [(0, len(batched_y) - len(y_grad)), (0, 0)])
        batched = backward(batched_x, batched_y, y_grad)
        # The gradient of Batch is another Unbatch. Its own name keeps it apart from the forward one.
        x_grad = client.unbatch(batched.of_input, index, own_id, shared_name="step/grad")
    return Gradients(x_grad, batched.of_weights), len(batched_x)


@click.command()
@click.option("--target", default="127.0.0.1:8500", show_default=True)
def main(target: str) -> None:
    inputs = [np.random.default_rng(rows).standard_normal((rows, 5)) for rows in ROWS]
    with ProcessPoolExecutor(len(inputs), multiprocessing.get_context("spawn")) as pool:
        try:
            results = list(pool.map(batched_step, [target] * len(inputs), inputs))
        except BatchloomError as error:
            raise click.ClickException(str(error)) from None

    alone = [backward(x, forward(x), loss_gradient(forward(x))) for x in inputs]
    for number, (x, (gradients, computed), expected) in enumerate(zip(inputs, results, alone)):
        print(f"process {number} brought {len(x)} rows and computed {computed}")
        np.testing.assert_allclose(gradients.of_input, expected.of_input)
    np.testing.assert_allclose(sum(got.of_weights for got, _ in results), sum(want.of_weights for want in alone))
    print("The gradients of every input and of the weights match the unbatched computation.")


if __name__ == "__main__":
    main()
