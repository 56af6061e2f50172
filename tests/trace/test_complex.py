"""Complex numbers between a real input and a real output."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

import knowmat as km
from tests.support import autograd_matrix, relative
from tests.trace.oracles import check, chord, constant, half_each, other

WEIGHT = torch.complex(constant(5, 5), constant(5, 5, seed=2))
WINDOW = torch.hann_window(8, dtype=torch.float64)


def pairs(z):
    return torch.view_as_real(z.resolve_conj())


def lifted(z):
    return torch.complex(z[:, :5], other(z)[:, -5:])


def fourier_layer(z):
    modes = torch.zeros(len(z), z.shape[1] // 2 + 1, dtype=torch.complex128)
    modes[:5, :3] = torch.einsum("im,io->om", fft.rfft(z)[:5, :3], WEIGHT)
    return fft.irfft(modes)


def parts_written(z):
    spectrum = fft.fft(z)
    spectrum.imag[:, ::2] = z[:, 1::2]
    spectrum[1] *= 2j
    spectrum[2].conj().add_(spectrum[3])
    spectrum[4].conj().imag.copy_(z[0])
    return pairs(spectrum)


AFFINE = {
    "there and back": lambda z: fft.irfft(fft.rfft(z, 11) * (0.5 - 2j) + 1j, 11),
    "two axes": lambda z: fft.fftshift(fft.fft2(z, norm="ortho")).real,
    "hermitian": lambda z: fft.hfft(fft.ihfft(z)[:, :4]),
    "imaginary part": lambda z: fft.ifft(z, dim=0).imag,
    "conjugate": lambda z: lifted(z).conj().imag,
    "conjugates in a product": lambda z: pairs(lifted(z)[:5].mH @ WEIGHT.conj()),
    "viewed as complex": lambda z: pairs(torch.view_as_complex(z.view(len(z), -1, 2)) / (1 + 2j)),
    "moved": lambda z: pairs(torch.cat([lifted(z), WEIGHT]).flip(0)[[7, 0, 7]].sum(1)),
    "padded and masked": lambda z: pairs(F.pad(torch.where(z[:, :5] > 0, lifted(z), 1j), (1, 1))),
    "cast": lambda z: (z.to(torch.complex128) * 1j).imag,
    "fourier layer": fourier_layer,
    "written in parts": parts_written,
    "inverse stft": lambda z: torch.istft(
        torch.stft(z, 8, 2, window=WINDOW, return_complex=True), 8, 2, window=WINDOW
    ),
    "magnitude": lambda z: fft.rfft(z).abs(),
    "norm": lambda z: torch.linalg.vector_norm(fft.fft(z), dim=1),
}


@pytest.mark.parametrize("shape", [(5, 8), (12, 26)], ids=["written out", "operator"])
@pytest.mark.parametrize("name", AFFINE)
def test_every_rule_gives_the_jacobian(name, shape):
    check(lambda z: AFFINE[name](z).flatten()[::7], shape=shape)


def test_the_spellings_of_a_power_spectrum_agree():
    def frozen(z):
        return chord(torch.square)(fft.rfft(z).abs())

    check(lambda z: fft.rfft(z).abs() ** 2, frozen)
    check(lambda z: (fft.rfft(z) * fft.rfft(z).conj()).real, frozen)
    check(lambda z: pairs(fft.rfft(z)).square().sum(-1), frozen)


def test_gates_denominators_and_angles_are_frozen():
    for function in (
        lambda z, hold: lifted(z) * hold(z[:, 3:].sigmoid()),
        lambda z, hold: lifted(z) * hold(z[:, 3:].sigmoid()).to(torch.complex128),
        lambda z, hold: lifted(z) / hold(lifted(z).abs() + 1),
        lambda z, hold: torch.polar(z.abs(), hold(fft.fft(z + 0.1j).angle())),
    ):
        check(
            lambda z, f=function: pairs(f(z, lambda t: t)),
            lambda z, f=function: pairs(f(z, torch.detach)),
        )


@pytest.mark.parametrize("product", [torch.mul, torch.matmul])
def test_equal_factors_share_a_product(product):
    check(
        lambda z: pairs(product(lifted(z), lifted(z.flip(1)))),
        lambda z: pairs(half_each(lifted(z), lifted(z.flip(1)), product)),
    )
    check(
        lambda z: pairs(product(w := lifted(z), w)),
        lambda z: pairs(half_each(lifted(z), lifted(z), product)),
    )


@pytest.mark.parametrize("name", ["angle", "exp", "sgn"])
def test_other_operations_take_their_tangent(name):
    def model(z):
        return getattr(torch, name)(lifted(z[0])).real

    x = constant(1, 5, 8)
    with pytest.warns(RuntimeWarning, match=f"`{name}`.*tangent"):
        assert relative(km.matrix(model, x).dense(), autograd_matrix(model, x)) < 1e-10


def test_silence_has_no_slope():
    x = F.pad(constant(1, 8), (0, 24))

    def model(wave):
        return torch.stft(wave, 8, 4, window=WINDOW, return_complex=True).abs()

    assert relative(km.matrix(model, x).dense(), autograd_matrix(model, x)) < 1e-10


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(WEIGHT[0].clone())
        self.head = nn.Linear(5, 3).double()

    def forward(self, wave):
        return self.head((fft.rfft(wave) * self.gains.conj()).abs())


@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_a_batch_through_complex_weights(rule):
    model, xs = Filter(), constant(3, 8)
    for x, M in zip(xs, km.matrices(model, xs, rule=rule), strict=True):
        assert relative(M, autograd_matrix(model, x[None])) < 1e-10
