"""Budgets for work on the CPU. They read a clock, so only `make benchmarks` runs them."""

import time
import timeit
from contextlib import suppress

from f4gemm._errors import ArgumentError
from f4gemm.hsaco import catalog
from f4gemm.hsaco.reader import read_code_object, read_image
from f4gemm.tables import model
from f4gemm.tables.lookup import DATA
from f4gemm.tables.reader import read_table
from f4gemm.tools import output
from support.aiter_files import object_path
from support.damage import damaged_images


def cpu_seconds(work, repeats=1):
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeats, number=1))


def test_the_shipped_table_loads_in_20_ms():
    assert cpu_seconds(lambda: read_table(DATA / "gfx950.csv"), 10) < 0.020


def test_100_000_rows_load_in_linear_time(tmp_path):
    def seconds(count, repeats):
        path, symbol = tmp_path / str(count), catalog.symbol_of("256x256")
        lines = "".join(f"256,{m + 1},256,512,0,{symbol}\n" for m in range(count))
        path.write_text(f"cu_num,M,N,K,splitK,kernelName\n{lines}")
        return cpu_seconds(lambda: read_table(path), repeats)

    assert seconds(100_000, 1) < 3 * 20 * seconds(5_000, 2)


def test_a_ranking_takes_under_200_microseconds():
    objects = [obj for obj in catalog.known().values() if obj.family.b_shuffled]

    def hundred_rankings():
        for m in range(1, 101):
            model.rank(objects, m, 8192, 8192, 256)

    assert cpu_seconds(hundred_rankings, 5) / 100 < 200e-6


def test_20_000_rows_print_in_2_seconds():
    rows = [[m, "32x128", m / 7] for m in range(20_000)]
    assert cpu_seconds(lambda: output.print_table(["a", "b", "c"], rows)) < 2


def test_a_damaged_code_object_is_read_or_refused_in_a_second():
    for image in damaged_images(read_image(object_path())):

        def read(image=image):
            with suppress(ArgumentError):
                read_code_object(image)

        assert cpu_seconds(read) < 1
