import pytest
import typer

from narrowcast.cli.options import size_option

parse = size_option("").parser


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2000000000", 2 * 10**9),
        ("2e+09", 2 * 10**9),
        ("1.073741824e+09", 1 << 30),
        ("2E9", 2 * 10**9),
        ("1.5GiB", 3 << 29),
        (" 4 gb ", 4 * 10**9),
        ("4Gi", 4 << 30),
        ("512M", 512 * 10**6),
    ],
)
def test_sizes(text, size):
    assert parse(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1", "1,5GB", "4GB 512MB", "2e+", "1e999999999", "3 apples"])
def test_no_part_of_a_size_is_passed_over(text):
    with pytest.raises(typer.BadParameter, match="not a size"):
        parse(text)
