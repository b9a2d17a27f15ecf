"""Small pieces that many kernels use."""

from kernels_gpu.language import (
    LINE,
    TEAM,
    Bytes,
    Floats,
    Ints,
    Words,
    atomic_add,
    barrier,
    device,
    dp4a,
    exp,
    fence,
    from_bits,
    host_fence,
    lane_xor,
    local,
    nearest,
    prefetch,
    present,
    store4,
    thread,
    to_bits,
    unroll,
)

SLICE = 32  # activations that share a scale
PAGE = 64  # tokens in a page of keys or values
HISTORY = 32  # positions in a ring
TAPS = 4  # of a convolution
MOST_DRAFTS = 7  # of a run
ROW_THREADS = 256  # in a group that works on one row
LOWEST = -3e38

# The window's buffer: a header, then a record for each row. A run is the rows of one sequence, and BEFORE and AFTER
# count those of a row's run. Record i also has the row that output i comes from, and the one that leads run i.
# DRAFTS counts the rows at a run's end that may be taken back, and SOURCE is the row that a row of the head follows.
ROW_COUNT, OUTPUT_COUNT, SERIAL, RUN_COUNT, LOGIT_COUNT, HEADER = range(6)
TOKEN, POSITION, PAGES, OUTPUT, SLOT, BEFORE, AFTER, LEADER, DRAFTS, SOURCE, RECORD = range(11)


@device
def row_field(window: Ints, row: int, field: int) -> int:
    return window[HEADER + row * RECORD + field]


@device
def counted(count: Ints) -> int:
    """None stands for one. That spares a token's kernels a load which all their others would wait for."""
    return count[0] if present(count) else 1


@device
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@device
def team_sum(value: float) -> float:
    for step in unroll(4):
        value += lane_xor(value, 1 << step)
    return value


@device
def team_max(value: float) -> float:
    for step in unroll(4):
        value = max(value, lane_xor(value, 1 << step))
    return value


@device
def group_sum(value: float, *, threads: int = ROW_THREADS) -> float:
    by_team = local(Floats, threads // TEAM)
    value = team_sum(value)
    barrier()  # in a loop, the last turn's sums may still be wanted
    if thread() % TEAM == 0:
        by_team[thread() // TEAM] = value
    barrier()
    value = by_team[thread() % TEAM]
    for further in unroll(threads // TEAM // TEAM - 1):
        value += by_team[thread() % TEAM + TEAM * (further + 1)]
    return team_sum(value)


@device
def group_max(value: float) -> float:
    """Of ROW_THREADS threads."""
    by_team = local(Floats, ROW_THREADS // TEAM)
    value = team_max(value)
    barrier()
    if thread() % TEAM == 0:
        by_team[thread() // TEAM] = value
    barrier()
    return team_max(by_team[thread() % TEAM])


@device
def group_prefix(count: int) -> int:
    """The sum of those of the threads before this one, among ROW_THREADS."""
    by_team, before = local(Ints, ROW_THREADS // TEAM), 0
    for step in unroll(4):
        other = lane_xor(count, 1 << step)
        before, count = before + (other if thread() & 1 << step else 0), count + other
    barrier()
    if thread() % TEAM == 0:
        by_team[thread() // TEAM] = count
    barrier()
    count = by_team[thread() % TEAM] if thread() % TEAM < thread() // TEAM else 0
    for step in unroll(4):
        count += lane_xor(count, 1 << step)
    return before + count


@device
def prefetch_span(start: Bytes, size: int, *, threads: int) -> None:
    """By a whole group."""
    for offset in range(LINE * thread(), size, LINE * threads):
        prefetch(start + offset)


@device
def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + exp(-x))


@device
def ring_entry(window: Ints, row: int, back: int) -> int:
    """Where the rings of all slots keep the position `back` before this row's."""
    return row_field(window, row, SLOT) * HISTORY + (row_field(window, row, POSITION) - back) % HISTORY


@device
def is_last_group(arrivals: Ints, groups: int) -> bool:
    """True in the one group that gets here last, which then sees what all the others wrote.

    This saves a launch, and nobody waits. `arrivals` is zero before and after.
    """
    earlier = local(Ints, 1)
    barrier()
    if thread() == 0:
        fence()  # with the barriers, this thread's fences order the accesses of its whole group
        earlier[0] = atomic_add(arrivals, 1)
        if earlier[0] == groups - 1:
            arrivals[0] = 0
        fence()
    barrier()
    return earlier[0] == groups - 1


@device
def signal(flag: Ints, window: Ints) -> None:
    """Tells the host that all which this group has written or seen is there to read."""
    barrier()
    if thread() == 0 and present(flag):
        host_fence()
        flag[0] = window[SERIAL]


@device
def slice_peak(four: Floats) -> float:
    """The largest magnitude in a slice that eight neighbours hold. As bits, a NaN wins, and so reaches the logits."""
    peak = 0
    for i in unroll(4):
        peak = max(peak, to_bits(four[i]) & 0x7FFFFFFF)
    for step in unroll(3):
        peak = max(peak, lane_xor(peak, 1 << step))
    return from_bits(peak)


@device
def emit(four: Floats, valid: bool, index: int, values: Floats, codes: Words, scales: Floats) -> None:
    """Writes activations `index` to `index + 3` in both forms that matrices read. Eight neighbours hold a slice.

    `scales` gets two numbers for each slice: the scale of its codes, and the sum of its values.
    """
    peak = slice_peak(four)
    inverse = 127.0 / peak if peak > 1e-30 else 0.0
    word = 0
    for i in unroll(4):
        word |= (int(nearest(four[i] * inverse)) & 0xFF) << 8 * i
    total = dp4a(word, 0x01010101, 0)
    for step in unroll(3):
        total += lane_xor(total, 1 << step)
    if valid:
        store4(values + index, four)
        codes[index // 4] = word
        if index % SLICE == 0:
            scale = peak * (1 / 127)
            scales[index // SLICE * 2] = scale
            scales[index // SLICE * 2 + 1] = scale * float(total)
