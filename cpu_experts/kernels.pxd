"""The kernels that every instruction set offers. Each runs on one thread; the callers divide the work over the pool.

As in GGML's K-quants, a row consists of super-blocks of 256 values, and those of sub-blocks of 32. The last super-block
of a row may be short. An input is one row of activations, which a weight matrix is multiplied with.
"""

from libc.stdint cimport int8_t, uint8_t

cdef enum:
    SUB_BLOCK = 32  # every row is a whole number of these
    NUM_SUB_BLOCKS = 8  # in a super-block
    SUPER_BLOCK = NUM_SUB_BLOCKS * SUB_BLOCK
    MAX_GEMV_INPUTS = 4  # `matmul` uses GEMM for more. With GEMV, the bits of a result depend on its own input alone
    MAX_GEMV_ROWS = 32  # `matmul_in_window` uses only GEMV in a window of up to this many rows
    MATMUL_SCRATCH_BYTES = 1 << 16


cdef struct Q8Block:  # a super-block of quantized activations: value = quant * the scale of its sub-block
    int8_t quants[SUPER_BLOCK]
    float scales[NUM_SUB_BLOCKS]
    float sums[NUM_SUB_BLOCKS]  # of each sub-block's values, for weights that have an offset or a zero point
    float half_sums[2 * NUM_SUB_BLOCKS]  # the same for each 16 values


cdef struct Input:
    float* values  # what float weights read
    Q8Block* quantized  # what quantized weights read


cdef struct WeightRows:  # consecutive rows of a weight matrix
    const uint8_t* data
    const uint8_t* next_data  # what this thread will probably read next, to prefetch
    size_t row_bytes
    int num_rows
    int num_columns


# out[i * out_stride + r] = row r · inputs[i]. `blocks` is `weights.data`, which each type reads as its own struct.
ctypedef void (*Matmul)(
    const uint8_t* blocks, const WeightRows* weights, const Input* inputs, int num_inputs, float* out,
    size_t out_stride, char* scratch,
) noexcept nogil
ctypedef void (*Dequantize)(const uint8_t* row, int num_columns, float* out) noexcept nogil


cdef struct QuantType:
    Matmul matmul
    Dequantize dequantize
    int block_weights
    int block_bytes
    bint is_float


cdef struct Matrix:
    QuantType type
    const uint8_t* data
    size_t row_bytes
    int num_rows
    int num_columns


cdef enum ActivationKind:  # callers in Python give these by number
    SWIGLU = 0  # silu(gate) * up
    GEGLU = 1  # gelu(gate) * up, with the tanh approximation
    CLAMPED_SWIGLU = 2  # g * σ(alpha * g) * (u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit)
    SOFT_CAPPED_SWIGLU = 3  # soft_cap(gate, gate_cap) * σ(gate) * soft_cap(up, up_cap)


cdef struct Activation:
    ActivationKind kind
    float alpha
    float limit
    float gate_cap
    float up_cap


cdef class Kernels:
    cdef dict quant_types  # a type's name -> the bytes of its QuantType

    # Fills sub-blocks first to first + count - 1 of the row at `out`. `values` holds just those sub-blocks.
    cdef void (*quantize)(const float* values, Q8Block* out, int first, int count) noexcept nogil
    # `size` is a multiple of SUB_BLOCK, and `out` may be one of the inputs.
    cdef void (*gated_activation)(
        const Activation* activation, const float* gate, const float* up, float* out, int size
    ) noexcept nogil
    # Replaces each of any number of values x with cap * tanh(x / cap).
    cdef void (*soft_cap)(float* values, float cap, int size) noexcept nogil
    # out += scale * values. `size` is a multiple of SUB_BLOCK.
    cdef void (*add_scaled)(float* out, const float* values, float scale, int size) noexcept nogil

    cdef void add_type(self, str type_name, QuantType quant_type)
    # Checks a uint8 array [rows, row bytes]. The caller keeps it alive.
    cdef Matrix matrix(self, str type_name, const uint8_t[:, ::1] data) except *


cdef inline int count_super_blocks(int num_columns) noexcept nogil:
    return (num_columns + SUPER_BLOCK - 1) // SUPER_BLOCK


cdef inline WeightRows weight_rows(const Matrix* matrix, const uint8_t* data, int first, int count) noexcept nogil:
    """Selects rows of `data`, which is the matrix's own or that of another with the same shape and type."""
    data += first * matrix.row_bytes
    return WeightRows(data, data + count * matrix.row_bytes, matrix.row_bytes, count, matrix.num_columns)


cdef inline void matmul_in_window(
    int num_window_rows, const Matrix* matrix, const WeightRows* weights, const Input* inputs, int num_inputs,
    float* out, size_t out_stride, char* scratch,
) noexcept nogil:
    """Multiplies so that in a decode window a row's bits do not depend on the other rows.

    That may take several GEMV calls, of which the later ones find the weights in the cache.
    """
    cdef int batch_size
    while num_inputs > 0:
        batch_size = min(num_inputs, MAX_GEMV_INPUTS) if num_window_rows <= MAX_GEMV_ROWS else num_inputs
        matrix.type.matmul(weights.data, weights, inputs, batch_size, out, out_stride, scratch)
        inputs += batch_size
        out += batch_size * out_stride
        num_inputs -= batch_size
