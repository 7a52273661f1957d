import torch

from lightning_zero3.ops.master import Master, encode, reconcile


def random_floats():
    bits = torch.randint(-(2**31), 2**31, (300_000,), generator=torch.Generator().manual_seed(0)).int()
    return bits.view(torch.float32)


def test_the_split_is_lossless_and_its_weight_is_torchs_cast_but_for_ties():
    values = random_floats()
    values = torch.cat([values[~values.isnan()], torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1 + 2**-8])])
    weight, rest = encode(values, torch.bfloat16)
    assert torch.equal(Master(weight, rest).value().view(torch.int32), values.view(torch.int32))
    ties = rest == -(2**15)
    assert torch.equal(weight[~ties], values.bfloat16()[~ties]) and (weight[ties].abs() > values[ties].abs()).all()


def test_nan_stays_nan():
    values = random_floats()
    assert torch.equal(encode(values, torch.bfloat16)[0].isnan(), values.isnan())


def test_a_16_bit_write_keeps_the_master_only_where_the_weight_is_unchanged():
    for dtype in (torch.bfloat16, torch.float16):
        value = torch.tensor([1.0001, -0.9999, 3.0001])
        master, edited = Master(*encode(value.clone(), dtype)), torch.tensor([1, 0, 5], dtype=dtype)
        master.assign(edited)
        assert master.value().tolist() == reconcile(value, edited).tolist() == [value[0], 0, 5]


def test_torchs_cast_of_a_tie_is_no_edit():
    tie = torch.tensor([1 + 2**-8])
    assert encode(tie.clone(), torch.bfloat16)[0] != tie.bfloat16() and reconcile(tie, tie.bfloat16()) == tie
