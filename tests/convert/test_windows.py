"""The text that a conversion calibrates on."""

from support import new_model
from tokenizer_kinds import save_tokenizer

from bypath.convert.recipe import Recipe
from bypath.convert.windows import gather_windows


def test_every_window_starts_with_the_tokenizers_bos(text_file, tmp_path):
    config, recipe = new_model("dense", vocab_size=420).config, Recipe(depth=0.5, data=[str(text_file)])
    for windows in gather_windows(recipe, save_tokenizer("metaspace", tmp_path), config):
        assert (windows[:, 0] == 1).all()
        assert (windows == 1).sum() <= len(windows) + 1  # and the one at the start of the document
