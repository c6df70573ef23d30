# The public names. Type checkers read this file, and so does __init__.py, which needs the imports to be relative.
from . import cells as cells
from .core.backend import CompileError as CompileError
from .core.backend import FallbackWarning as FallbackWarning
from .core.backend import backend as backend
from .core.cell import Cell as Cell
from .core.tree import detach as detach
from .layers.accelerate import accelerate as accelerate
from .layers.dropins import GRU as GRU
from .layers.dropins import LSTM as LSTM
from .layers.dropins import RNN as RNN
from .layers.explain import explain as explain
from .layers.layer import Layer as Layer
from .layers.recurrent import Recurrent as Recurrent
