"""For each GGUF file: its size in Bypath, and the KL from its own weights, dequantised and run as float32."""

import statistics
from collections import Counter
from pathlib import Path

import torch
from harness import THREADS, WINDOW, Table, logprobs, mean_kl, new_parser, text_windows

import bypath
from bypath.checkpoint.source import open_source
from bypath.engine.runtime import Runtime

if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="of one model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=2)
    arguments = parser.parse_args()
    windows = text_windows(arguments.files[0], arguments.text.read_text("utf-8"), arguments.windows, WINDOW)
    table = Table("gguf_types", arguments, "File", "Its types, by bytes", "Tensors, MB", "In Bypath, MB", "KL")
    for path in arguments.files:
        folder, sizes = open_source(path), Counter()
        for place in folder.places.values():
            sizes[place.stored.type.name] += place.stored.nbytes
        with torch.no_grad():
            exact = bypath.load(path)(torch.tensor(windows)).logits[:, WINDOW // 2 : -1].log_softmax(-1).numpy()
        runtime = Runtime(folder, threads=THREADS)
        kl = statistics.fmean(mean_kl(wanted, logprobs(runtime, window)) for wanted, window in zip(exact, windows))
        types, size = [name for name, _ in sizes.most_common() if name != "F32"], runtime.backend.weight_bytes.total
        cells = f"{sizes.total() / 1e6:,.0f}", f"{size / 1e6:,.0f}", f"{kl:.4f}"
        table.add(path.stem.rpartition(".")[2], ", ".join(types), *cells, kl=kl, bytes=size, file_bytes=sizes.total())
        runtime.close()
    table.save()
