from psyolo.utils.text import format_count


def test_format_count_agrees_in_number():
    counts = [(1, "image"), (0, "image"), (1200, "box"), (2, "class"), (2, "study", "studies")]
    expected = ["1 image", "0 images", "1,200 boxes", "2 classes", "2 studies"]
    assert [format_count(*arguments) for arguments in counts] == expected
