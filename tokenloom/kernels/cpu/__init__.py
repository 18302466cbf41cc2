def instruction_sets() -> list[str]:
    return []
