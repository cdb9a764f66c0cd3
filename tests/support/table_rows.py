from f4gemm.plan.config import Config
from f4gemm.tables.rows import Row
from f4gemm.tables.writer import write_table


def row(m=64, kernel="64x128", splits=1, **changes):
    config = Config(kernel, splits)
    usual = Row("gfx950", 256, "MI355X", "gemm", m, 4096, 1024, config, 7.5, 0.0, "measured", "me")
    return usual._replace(**changes)


def table(path, *rows):
    write_table(path, rows)
    return path


def unplaced(rows):
    return [row._replace(where="") for row in rows]
