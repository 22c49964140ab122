def checksum(completion_ids, answer, **_):
    """Nearly any change to a completion changes its reward, unless the answer is 0, 3 or 6."""
    pairs = zip(completion_ids, answer, strict=True)
    return [sum(ids) % 5 / 4 if int(number) % 3 else 0.5 for ids, number in pairs]
