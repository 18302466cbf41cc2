"""Texts at which ways of cutting words part."""

TEXTS = [
    "Hello world. I'm sure they'LL say it's 1234567 or 3.14159, don't YOU'RE.",
    "def parseHTTPResponse(self, x_y):\r\n\treturn a/b;//c\n/d {'k': [1, 22, 333]}  \n\n\n    .attr += #tag",
    "a  two spaces,   three\t\ttabs \n \n\u00a0hard and trailing   ",
    "Café déjà vu, naïve STRASSE straße, привет Мир, γειά σου",
    "我想在apple工作1314151天。 東京タワーへ行く、안녕하세요 세계",
    "مرحبا بالعالم ١٢٣",
    "🦙🚀 (normal) ✅ $100 + 5% = €7 -- ... !!!\n??? <b>~^|`",
]
# llama.cpp never composes an accent, and its stand-ins for the patterns that tell cases apart cut words at marks.
WITH_MARKS = ["नमस्ते दुनिया, สวัสดีครับ", "Cafe\u0301"]
