"""The tiles that a matrix product may use. A tile changes the speed, but not the order of any sum."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warp_count: int
    stage_count: int
    uses_tma: bool = False
    is_transposed: bool = False
    is_persistent: bool = False


# Row counts are rounded up to one of these, and each has its own tile. Any larger count uses the last one's.
ROW_BUCKETS = 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048

# It fits every GPU. Any other tile is used only where it gives the same bits.
REFERENCE_TILE = Tile(64, 64, 256, 4, 3)
_FEW_ROWS_TILE = Tile(16, 32, 512, 4, 4)
_MANY_ROWS_TILE = Tile(128, 128, 128, 8, 3)


def get_default_tile(row_count: int) -> Tile:
    if row_count <= 16:
        return _FEW_ROWS_TILE
    return REFERENCE_TILE if row_count <= 256 else _MANY_ROWS_TILE


# Each with the least and the most rows for which it is timed.
_CANDIDATES = [
    (Tile(16, 32, 512, 2, 4, uses_tma=True), 1, 16),
    (Tile(16, 32, 1024, 2, 4, uses_tma=True), 1, 16),
    (Tile(16, 16, 1024, 2, 3, uses_tma=True), 1, 16),
    (Tile(16, 64, 256, 4, 5, uses_tma=True, is_transposed=True), 1, 16),
    (Tile(32, 32, 512, 4, 6, uses_tma=True), 32, 32),
    (Tile(32, 64, 256, 4, 4, uses_tma=True, is_transposed=True), 32, 64),
    (Tile(64, 32, 512, 4, 4, uses_tma=True), 32, 128),
    (Tile(64, 64, 256, 4, 6, uses_tma=True), 64, 256),
    (Tile(64, 128, 128, 4, 4, uses_tma=True), 64, 384),
    (Tile(128, 64, 256, 4, 4, uses_tma=True), 128, 768),
    (Tile(128, 128, 128, 8, 6, uses_tma=True, is_persistent=True), 128, 2048),
    (Tile(128, 256, 128, 8, 4, uses_tma=True, is_persistent=True), 128, 2048),
]


def get_candidate_tiles(row_count: int, has_tma: bool) -> list[Tile]:
    """Without TMA, the same shapes are loaded through pointers. Some may not fit in shared memory."""
    tiles = [tile for tile, min_rows, max_rows in _CANDIDATES if min_rows <= row_count <= max_rows]
    if not has_tma:
        tiles = [tile._replace(uses_tma=False, is_persistent=False, stage_count=3) for tile in tiles]
    return [get_default_tile(row_count), *tiles]
