"""Makes a model of 100 KB that needs no training: it thinks one thought, and then calls one tool, in Qwen's form.

Its only layer does nothing, so each token depends on the one before it alone, and the weights are a table of that.
"""

from itertools import pairwise

import gguf
import numpy

_THOUGHT = ("Hmm,", " perhaps", " three", " numbers", " sum", " toward", " eighty-one", " overall.")
_CALL = ("<tool_call>", "\n<function=get_code>\n<parameter=sum>\n81\n</parameter>\n</function>\n", "</tool_call>")
# Any other token leads to the first of these. With thinking off, the prompt itself ends in the end of a thought.
_SCRIPT = (*_THOUGHT, "\n</think>\n\n", *_CALL, "<|im_end|>")
_WIDTH = 32

THOUGHT = "".join(_THOUGHT)
THOUGHT_TOKENS = len(_THOUGHT)


def write(path):
    plain = ["<unk>", "<s>", "\u2581"]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*plain, *single_bytes, *_SCRIPT]
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.NORMAL, *[kind.BYTE] * 256, *[kind.USER_DEFINED] * len(_SCRIPT)]

    # Each token of the script has a dimension of its own, and all the others share the first.
    dimensions = [_SCRIPT.index(token) + 1 if token in _SCRIPT else 0 for token in tokens]
    embeddings = numpy.eye(_WIDTH, dtype="float32")[dimensions]
    output = numpy.zeros_like(embeddings)
    for token, following in pairwise(("<unk>", *_SCRIPT)):
        output[tokens.index(following), dimensions[tokens.index(token)]] = 10

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(32768)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(_WIDTH, "float32"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", numpy.zeros((_WIDTH, _WIDTH), "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
