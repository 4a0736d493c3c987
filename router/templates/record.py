"""Records in cases.json what `transformers` renders for each case. Run it after changing a case or a template."""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template  # type: ignore[import-not-found, unused-ignore]


def main() -> None:
    folder = Path(__file__).parent
    cases = json.loads((folder / "cases.json").read_text(encoding="utf-8"))
    for case in cases:
        texts, _ = render_jinja_template(
            conversations=[case["messages"]],
            tools=case.get("tools"),
            chat_template=(folder / case["template"]).read_text(encoding="utf-8"),
            add_generation_prompt=case["ending"] == "generation_prompt",
            continue_final_message=case["ending"] == "final_message",
            bos_token="<s>",
            eos_token="</s>",
            **case.get("variables", {}),
        )
        case["expected"] = texts[0]
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    (folder / "cases.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
