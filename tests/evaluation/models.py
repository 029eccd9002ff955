"""Tiny models in folders, as the commands load them."""

import copy

from tests.integrations import vlms


def save(kind, folder="model", reply_start=""):
    """Save a tiny model of a family with a chat template, which ends in `reply_start`."""
    model, processor = vlms.load(kind)
    if not processor.chat_template:
        processor = copy.copy(processor)
        modalities = ["image"] if kind in vlms.NO_VIDEO else ["image", "video"]
        marks = {name: vlms._placeholder(kind, name) for name in modalities}
        part = f"{{{{ x.text or {marks}[x.type] }}}}"
        processor.chat_template = (
            f"{{% for x in messages[0].content %}}{part}{{% endfor %}}{reply_start}"
        )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
