"""The largest inputs that are accepted. Each is checked before memory is taken."""

MAX_SITES = 2_000_000
MAX_STATES = 256
# Where a model or a user lists them, as for the vocabulary of a language model.
MAX_LISTED_STATES = 2**20
MAX_CELLS = 2_000_000_000
MAX_FILE_BYTES = 4 * 2**30
# What a compressed file may unpack to, and a model file's parameters may take in memory.
MAX_UNPACKED_BYTES = 2**30
MAX_LINE = 2**24
# Sequences² × columns, for reweighting an alignment.
MAX_COMPARISONS = 10**13

# Working arrays are cut into pieces of about this many numbers.
WORKING_CELLS = 2**22


def check_size(n_rows: int, n_sites: int) -> None:
    """Refuse a table that is too large to hold in memory."""
    if n_sites > MAX_SITES:
        raise ValueError(f"{n_sites:,} sites are more than the limit of {MAX_SITES:,}")
    if n_rows * n_sites > MAX_CELLS:
        raise ValueError(
            f"{n_rows:,} rows of {n_sites:,} sites are more than the limit of {MAX_CELLS:,} "
            "values in memory; stream them from a DataLoader or a memory-mapped array"
        )


def check_states(n_states: int) -> None:
    """Refuse a count of states that would take too much memory just to list."""
    if n_states > MAX_LISTED_STATES:
        raise ValueError(f"{n_states:,} states are more than the limit of {MAX_LISTED_STATES:,}")


def check_file(n_bytes: int) -> None:
    """Refuse a file that is too large to read."""
    if n_bytes > MAX_FILE_BYTES:
        raise ValueError(
            f"its {n_bytes:,} bytes are more than the limit of {MAX_FILE_BYTES:,}; "
            "stream the rows from a DataLoader or a memory-mapped array"
        )


def check_unpacked(n_bytes: int) -> None:
    """Refuse a small file that stands for too many bytes."""
    if n_bytes > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")


def rows_per_piece(cells_per_row: int) -> int:
    """How many rows to work on at once."""
    return max(1, WORKING_CELLS // max(1, cells_per_row))
