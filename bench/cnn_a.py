"""`--model bench/cnn_a.py:FACTORY`: the shared CIFAR-10 CNNs, for inputs in 0..1."""

from bench.peers import PeerModel
from tests import assets


def create_adv():
    return PeerModel(assets.load_cnn_a("cnn_a_adv"), **assets.CNN_A_NORMALIZATION)


def create_mix4():
    return PeerModel(assets.load_cnn_a("cnn_a_mix4"), **assets.CNN_A_NORMALIZATION)
