"""Races between waves and between workgroups, and the random order."""

import itertools

import numpy as np
import pytest

from f4gemm.emulator import EmulationError
from f4gemm.emulator.races import Access, Origin, find_race

from .assembler import launch

LANE = np.arange(64, dtype=np.uint32)
WRITE, READ = "ds_write_b32 v2, v1", "ds_read_b32 v3, v2"
DIRECT = "s_mov_b32 m0, 0; buffer_load_dword v2, s[12:15], 0 offen lds"
WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
STORE = "global_store_dword v2, v3, s[10:11]"
ATOMIC = "global_atomic_add_f32 v2, v3, s[10:11]"
LOAD = "global_load_dword v3, v2, s[10:11]"


def two(who, first, second, **options):
    """Runs `first` on wave or workgroup 0 and `second` on number 1. v1 is the lane, v2 4 * v1."""
    code = f"""
        s_mov_b64 s[12:13], s[8:9]; s_mov_b32 s14, 256; s_mov_b32 s15, 0
        v_and_b32 v1, 63, v0; v_lshlrev_b32 v2, 2, v1
        v_readfirstlane_b32 s20, v0; s_or_b32 s20, s20, s2; s_cbranch_scc0 first
        {second}; s_endpgm
        first: {first}
    """
    shape = {"block": (128, 1, 1)} if who == "waves" else {"grid": (2, 1, 1)}
    outputs = np.zeros(128, np.uint32)
    launch(code, LANE, outputs, lds=1024, **shape, **options)
    return outputs


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("write", [WRITE, DIRECT])
def test_a_wait_and_a_barrier_order_waves_on_different_paths(write, seed):
    reader = f"s_barrier; {READ}; {WAIT}; {STORE}"
    outputs = two("waves", f"{write}; {WAIT}; s_barrier", reader, seed=seed)
    np.testing.assert_array_equal(outputs[:64], LANE)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"{WRITE}; {WAIT}", READ),
        (f"{READ}; {WAIT}", WRITE),
        (WRITE, "ds_write_b32 v2, v2"),
        (f"{DIRECT}; {WAIT}", READ),
        (f"{READ}; {WAIT}", DIRECT),
        (WRITE, "ds_read_u8 v3, v2 offset:255"),
        (f"{WRITE}; s_barrier", f"s_barrier; {READ}"),
        (f"{READ}; s_barrier", f"s_barrier; {WRITE}"),
        (f"{DIRECT}; s_waitcnt lgkmcnt(0); s_barrier; s_barrier", f"s_barrier; s_barrier; {READ}"),
        (f"s_barrier; {WRITE}; {WAIT}; s_barrier", f"s_barrier; {READ}; {WAIT}; s_barrier"),
    ],
)
def test_a_race_in_lds(first, second, seed):
    with pytest.raises(EmulationError, match=r"probe: a race on offset \d+ of LDS"):
        two("waves", first, second, seed=seed)


@pytest.mark.parametrize(
    ("who", "first", "second"),
    [
        ("waves", READ, READ),
        ("waves", f"{WRITE}; {READ}", "ds_read_b32 v3, v2 offset:256"),
        ("waves", WRITE, WRITE),
        ("waves", f"{READ}; s_barrier", f"s_barrier; {DIRECT}"),
        ("waves", WRITE, f"s_mov_b64 exec, 0; {READ}"),
        (
            "waves",
            f"{WRITE}; {WRITE} offset:256; s_waitcnt lgkmcnt(1); s_barrier",
            f"s_barrier; {READ}",
        ),
        ("workgroups", WRITE, READ),
        ("workgroups", ATOMIC, ATOMIC),
        ("workgroups", f"{STORE}; {STORE}; {LOAD}", f"{STORE} offset:256"),
    ],
)
def test_what_is_no_race(who, first, second):
    two(who, first, second)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (STORE, "offset 0 of 'outputs'.* workgroup 1 writes it"),
        ("global_store_byte v2, v3, s[10:11] offset:255", "offset 255 of 'outputs'"),
        (ATOMIC, "workgroup 0 writes it .* workgroup 1 updates it"),
        (LOAD, r"wave 0 of workgroup 0 writes it \(`global_store_dword .* 1 reads it \(`global_l"),
    ],
)
def test_a_race_between_workgroups(second, message):
    with pytest.raises(EmulationError, match=message):
        two("workgroups", f"{STORE}; {WAIT}; s_barrier", f"s_barrier; {second}")


def test_a_race_between_workgroups_of_different_batches():
    code = "s_and_b32 s20, s2, 255; v_mov_b32 v1, s20; global_store_byte v1, v1, s[10:11]"
    launch(code, LANE, np.zeros(256, np.uint8), grid=(256, 1, 1))
    with pytest.raises(EmulationError, match=r"workgroup 0 writes .* workgroup 256 writes"):
        launch(code, LANE, np.zeros(256, np.uint8), grid=(257, 1, 1))


@pytest.mark.parametrize("unit", ["block", "grid"])
def test_the_seed_decides_the_order(unit):
    """Float addition shows its order: 1 survives only if 2**30 and -2**30 have cancelled."""
    code = """
        v_readfirstlane_b32 s20, v0; s_lshr_b32 s20, s20, 4; s_lshl2_add_u32 s20, s2, s20
        s_load_dword s21, s[8:9], s20; s_waitcnt lgkmcnt(0); s_mov_b64 exec, 1
        v_mov_b32 v1, 0; v_mov_b32 v2, s21; global_atomic_add_f32 v1, v2, s[10:11]
    """
    shape = {"block": (192, 1, 1)} if unit == "block" else {"grid": (3, 1, 1)}

    def total(seed):
        out = np.zeros(1, np.float32)
        launch(code, np.array([2**30, -(2**30), 1], np.float32), out, seed=seed, **shape)
        return out[0]

    totals = [total(seed) for seed in range(12)]
    assert set(totals) == {0, 1}
    assert totals == [total(seed) for seed in range(12)]


def test_the_search_agrees_with_comparing_every_pair():
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(1500):
        accesses, touches = [], []
        for verb in rng.choice(["reads", "writes"], 3):
            size = int(rng.choice([1, 4]))
            starts, waves = rng.integers(0, 6, 2) * 3, rng.integers(0, 2, 2)
            values = rng.integers(0, 2, (2, 1), np.uint8).repeat(size, axis=1)
            accesses.append(Access(verb, Origin(0, waves), starts, size, values))
            for start, wave, value in zip(starts, waves, values, strict=True):
                touches.append((wave, verb, range(start, start + size), value.tobytes()))
        expected = any(
            a[0] != b[0] and "writes" in (a[1], b[1]) and set(a[2]) & set(b[2]) and a[1:] != b[1:]
            for a, b in itertools.combinations(touches, 2)
        )
        race = find_race(accesses, waves_per_owner=1)
        assert (race is not None) == expected, touches
        assert race is None or race.write.wave != race.other.wave
        outcomes.append(expected)
    assert 0.2 < np.mean(outcomes) < 0.8
