"""Cells from the literature, one short file each with the paper's equations, and the wrappers that regularise them."""

from recurra.cells import init
from recurra.cells.elman import ElmanCell
from recurra.cells.greff import GREFF_VARIANTS, GreffCell
from recurra.cells.gru import GRUCell
from recurra.cells.indrnn import IndRNNCell
from recurra.cells.jordan import JordanCell
from recurra.cells.layer_norm_lstm import LayerNormLSTMCell
from recurra.cells.lstm import LSTMCell
from recurra.cells.lstm_1997 import LSTM1997Cell
from recurra.cells.mamba import MambaCell
from recurra.cells.mlstm import mLSTMCell
from recurra.cells.reservoir import ReservoirCell
from recurra.cells.s4 import S4Cell, S4DCell
from recurra.cells.slstm import sLSTMCell

__all__ = [
    "GREFF_VARIANTS",
    "ElmanCell",
    "GRUCell",
    "GreffCell",
    "IndRNNCell",
    "JordanCell",
    "LSTM1997Cell",
    "LSTMCell",
    "LayerNormLSTMCell",
    "MambaCell",
    "ReservoirCell",
    "S4Cell",
    "S4DCell",
    "init",
    "mLSTMCell",
    "sLSTMCell",
]
