"""The text decoder and the grammars spell added tokens as the tokenizer's own decoder does."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from shoal.checkpoint.tokenizer.token_bytes import byte_reader
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary
from tests.checkpoints import make_checkpoint


def test_gemmas_added_runs_of_spaces_are_spaces(tmp_path):
    special, added = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], ["▁▁", "▁▁▁▁", "\n"]
    pieces = [*special, *added, "▁", "x", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbers, merges = {piece: at for at, piece in enumerate(pieces)}, [("▁", "▁"), ("▁▁", "▁▁")]
    made = Tokenizer(models.BPE(numbers, merges, byte_fallback=True, unk_token="<unk>"))
    made.normalizer = normalizers.Replace(" ", "▁")
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    made.add_special_tokens(special)
    made.add_tokens([AddedToken(each, normalized=False) for each in added])
    made.save(str(make_checkpoint(tmp_path, "gemma3_text", eos_token_id=1) / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GemmaTokenizer"}))

    vocabulary = Vocabulary(tmp_path)
    ids = vocabulary.backend.encode("x\n    x", add_special_tokens=False).ids
    assert numbers["▁▁▁▁"] in ids
    for spellings in (vocabulary.pieces, GrammarVocabulary(tmp_path, 320, [1]).tokens):
        assert b"".join(spellings[each] for each in ids).decode() == vocabulary.tokenizer.decode(ids)
    assert vocabulary.tokenizer.decode(ids) == "x\n    x"


def test_a_byte_level_tokenizers_added_tokens_are_plain_text():
    to_bytes = byte_reader(decoders.ByteLevel())
    assert (to_bytes("Ġa", False), to_bytes("▁é", True)) == (b" a", "▁é".encode())
