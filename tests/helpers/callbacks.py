"""Lightning callbacks that inject faults at a fixed point of training."""

import os
import signal

from pytorch_lightning import Callback


class KillProcessGroup(Callback):
    def __init__(self, pid):
        self.pid = pid

    def on_train_start(self, trainer, module):
        os.killpg(self.pid, signal.SIGKILL)


class InterruptError(Exception):
    pass


class Interrupt(Callback):
    """Raises at the start of `epoch`, or with `epoch=None` after the last checkpoint."""

    def __init__(self, epoch=None):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            raise InterruptError

    def on_train_end(self, trainer, module):
        raise InterruptError


class PressCtrlC(Callback):
    def __init__(self, seed=0, epoch=0):
        self.position = seed, epoch

    def on_train_epoch_start(self, trainer, module):
        if (module.config.seed, trainer.current_epoch) == self.position:
            raise KeyboardInterrupt


class CorruptHead(Callback):
    """Biases the head toward class 0 after `epoch`, which raises the validation loss."""

    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch + 1:
            *_, bias = module.model.head.parameters()
            bias.data[0] += 1000
