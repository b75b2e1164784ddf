"""Kernels for batch norm, ReLU and 4x4 max pooling at stride 2, on (batch, row, column, channel).

Batch norm and ReLU are monotonic, so pooling runs first and they process a quarter of the pixels.
A window's argmax is stored as the code 4 * (row % 4) + column % 4, or `_INACTIVE` if ReLU gave 0.
"""

from chirpmark.core.arrays import Array
from chirpmark.dsp.simd.vectors import select_equal, select_less
from chirpmark.models.fft_conv.cells import CHANNELS, kernel, load, splat, store

_INACTIVE = -1


@kernel
def compute_moments(y: Array, out: Array) -> None:
    """Write for each image a pivot, and the sums of (y - pivot) and of its square."""
    images, height, width, _ = y.shape
    for image in range(images):
        # Sums about one of the pixels avoid cancellation when the mean is large.
        pivot = load(y, (image * height + height // 2) * width + width // 2)
        total = squares = splat(0)
        for row in range(image * height, (image + 1) * height):
            row_total = row_squares = splat(0)
            for index in range(row * width, (row + 1) * width):
                difference = load(y, index) - pivot
                row_total += difference
                row_squares += difference * difference
            total += row_total
            squares += row_squares
        store(out, 3 * image, pivot)
        store(out, 3 * image + 1, total)
        store(out, 3 * image + 2, squares)


@kernel
def pool_maxima(y: Array, signs: Array, pooled: Array, argmax: Array) -> None:
    """Write each window's maximum, or its minimum in the channels whose sign is -1."""
    images, height, width, _ = y.shape
    _, rows, columns, _ = pooled.shape
    sign = load(signs, 0)
    for image in range(images):
        for row in range(rows):
            left = left_code = splat(0)
            # A strip of 4x2 pixels is the right half of one window and the left half of the next.
            for strip in range(columns + 1):
                corner = (image * height + 2 * row) * width + 2 * strip
                first_code = 8 * (row & 1) + 2 * (strip & 1)
                best, code = load(y, corner) * sign, splat(0)
                for pixel in range(1, 8):
                    value = load(y, corner + (pixel >> 1) * width + (pixel & 1)) * sign
                    code = select_less(best, value, splat(4 * (pixel >> 1) + (pixel & 1)), code)
                    best = select_less(best, value, value, best)
                code += splat(first_code)
                code = select_less(splat(15), code, code - splat(16), code)
                if strip:
                    index = (image * rows + row) * columns + strip - 1
                    store(pooled, index, select_less(left, best, best, left) * sign)
                    store(argmax, index, select_less(left, best, code, left_code))
                left, left_code = best, code


@kernel
def apply_norm_relu(norm: Array, pooled: Array, argmax: Array, out: Array) -> None:
    """Write ReLU((pooled - mean) * gain + bias). The rows of `norm` are mean, gain and bias."""
    mean, gain, bias, zero = load(norm, 0), load(norm, 1), load(norm, 2), splat(0)
    for index in range(pooled.size // CHANNELS):
        value = (load(pooled, index) - mean) * gain + bias
        store(out, index, select_less(value, zero, zero, value))
        store(argmax, index, select_less(zero, value, load(argmax, index), splat(_INACTIVE)))


@kernel
def sum_gradients(norm: Array, gradient: Array, pooled: Array, argmax: Array, out: Array) -> None:
    """Write each image's sums of the gradient after ReLU, and of it times (pooled - mean)."""
    images, rows, columns, _ = pooled.shape
    mean, zero = load(norm, 0), splat(0)
    for image in range(images):
        total = moment = zero
        for index in range(image * rows * columns, (image + 1) * rows * columns):
            passed = select_equal(
                load(argmax, index), splat(_INACTIVE), zero, load(gradient, index)
            )
            total += passed
            moment += passed * (load(pooled, index) - mean)
        store(out, 2 * image, total)
        store(out, 2 * image + 1, moment)


@kernel
def unpool_gradient(gradient: Array, argmax: Array, y: Array, terms: Array) -> None:
    """Replace y by its gradient: gain * routed window gradients + slope * (y - mean) + offset.

    The rows of `terms` are mean, gain, slope and offset.
    """
    images, height, width, _ = y.shape
    _, rows, columns, _ = gradient.shape
    mean, gain, slope, offset = load(terms, 0), load(terms, 1), load(terms, 2), load(terms, 3)
    zero, inactive = splat(0), splat(_INACTIVE)
    for image in range(images):
        for row in range(height):
            # A pixel lies in up to four windows: above and below, left and right.
            above, below = row // 2 - 1, row // 2
            left_above = left_below = zero
            left_above_code = left_below_code = inactive
            for column in range((width + 1) // 2):
                right_above = right_below = zero
                right_above_code = right_below_code = inactive
                index = (image * rows + above) * columns + column
                if column < columns and 0 <= above < rows:
                    right_above, right_above_code = load(gradient, index), load(argmax, index)
                if column < columns and below < rows:
                    index += columns
                    right_below, right_below_code = load(gradient, index), load(argmax, index)
                for pixel in range(2 * column, min(2 * column + 2, width)):
                    code = splat(4 * (row & 3) + (pixel & 3))
                    routed = select_equal(left_above_code, code, left_above, zero)
                    routed = select_equal(left_below_code, code, routed + left_below, routed)
                    routed = select_equal(right_above_code, code, routed + right_above, routed)
                    routed = select_equal(right_below_code, code, routed + right_below, routed)
                    index = (image * height + row) * width + pixel
                    store(y, index, gain * routed + (slope * (load(y, index) - mean) + offset))
                left_above, left_above_code = right_above, right_above_code
                left_below, left_below_code = right_below, right_below_code
