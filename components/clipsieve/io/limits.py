"""How large one pair may be. Each limit is checked before the memory that it guards is taken."""

MAX_PIXELS = 150_000_000
MAX_SAMPLES = 4 * MAX_PIXELS  # pixels times channels
MAX_PLANES = 1_000_000  # of a microscope's stack: channels times depths times moments
MAX_ASPECT_RATIO = 1_000  # a model scales the short side up, so a thin strip would grow without bound
MAX_IMAGE_BYTES = 512 * 2**20
MAX_RECORD_BYTES = 32 * 2**20  # a caption file, a JSON member, or a line of a table
MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked; its cells are held in memory
MAX_CAPTION_CHARACTERS = 65_536

TOO_LARGE = "file is over the size limit"
