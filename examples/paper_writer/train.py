"""Trains PaperRobot's writer on the train.txt and valid.txt in a folder.

python -m examples.paper_writer.train --data_path data/pubmed --model_dp runs/writer
"""

import sys

from absl import flags
from ml_collections import ConfigDict

import common
from common import cli
from common.cli import Old, Short
from examples.paper_writer import recipe

ORIGINAL_FLAGS: dict[str, Short | Old] = {
    "data_path": Short("data.root", "The folder that has train.txt and valid.txt."),
    "model_dp": Short("workdir", "As --workdir."),
    "freq": Short("data.min_count", "The vocabulary has the words that train.txt has this often."),
    "lower": Short("data.lower", "1 lower-cases every word of the data."),
    "max_len": Short("data.max_words", "The most words of an abstract to train on, and to write."),
    "word_dim": Short("model.width", "The width of the embedding and of the GRUs."),
    "hop": Short("model.hops", "The hops of each memory network."),
    "dropout": Short("model.dropout", "Dropout on the embeddings."),
    "layer_dropout": Short("model.output_dropout", "Dropout before the vocabulary's softmax."),
    "lr_rate": Short("learning_rate", "As --learning_rate."),
    "lr_method": Short("optimizer.name"),
    "num_epochs": Short("num_epoch", "As --num_epoch."),
    "gpu": Old(bool, lambda use: {} if use else {"platform": "cpu"}, "Any accelerator is used unless this is 0."),
    "cont": Old(bool, lambda _: {}, "A run in --model_dp is always resumed.", flags.DEFINE_bool),
    "model": Old(str, lambda _: {}, "A run resumes only from the last checkpoint in --model_dp."),
    "load": Old(bool, lambda _: {}, "The data is always read from its files.", flags.DEFINE_bool),
    "h": Old(int, lambda _: {}, "Attention has one head, as in the original, which ignores this too."),
    "pre_emb": Old(str, lambda _: {}, "The embedding starts at random, as in the original, which ignores this too."),
}

FLAGS = cli.new_flags()
CONFIG = cli.define_training_flags(FLAGS, recipe.TASK, recipe.__file__, ORIGINAL_FLAGS, recipe.LIMITS)


def make_task(config: ConfigDict, examples: common.ExampleIndex) -> "common.Task":
    from examples.paper_writer.task import WriterTask

    return WriterTask(config, examples)


def main(_: list[str]) -> cli.Outcome:
    return cli.train(FLAGS, CONFIG.read, make_task)


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
