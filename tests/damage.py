"""Random damage to a file's bytes, for property tests of parsers."""

from hypothesis import strategies as st

# Each edit: where (as a fraction of the length), how many bytes go, and what takes their place.
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3
)


def damaged(data, changes):
    for fraction, removed, inserted in changes:
        at = int(fraction * len(data))
        data = data[:at] + inserted + data[at + removed :]
    return data
