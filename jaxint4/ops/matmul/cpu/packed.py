"""Reads one panel of a quantized weight; `core.formats` gives the layout.

A `column` is the first of a vector's worth of the panel's channels.
"""

from jaxint4.core.formats.packing import GROUPS_PER_ROW, PANEL
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import F32, I8, I16, I32, Type, Value
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel

WORD_ROW = 4 * PANEL  # bytes
_BYTES_AHEAD = 8192
_GROUPS_AHEAD = 16


class Panel:
    def __init__(self, leaves: list[Value], index: Value, job: Job, kernel: Kernel) -> None:
        self._fn, self._lanes, self._packing = index.fn, kernel.lanes, kernel.packing
        packing, quads = kernel.packing, (job.groups + (GROUPS_PER_ROW - 1)) // GROUPS_PER_ROW
        self._keep = kernel.processor.prefetches_to_outer_caches
        self.words_per_octet = packing.bits // 4
        self._scale_kind = floats.STORAGE.get(packing.scale_type, I8)
        self._zero_kind = Type(f"i{GROUPS_PER_ROW * packing.bits}")
        self._words = leaves[0] + index * job.octets * (self.words_per_octet * WORD_ROW)
        self._scales = leaves[1] + index * job.groups * (PANEL * self._scale_kind.size)
        if packing.has_zeros:
            self._zeros = leaves[2] + index * quads * (PANEL * self._zero_kind.size)
        self._meta = leaves[-1] + index * quads * 4

    def word_address(self, octet: Value, column: Value) -> Value:
        return self._words + octet * (self.words_per_octet * WORD_ROW) + column * 4

    def words(self, octet: Value, column: Value) -> list[Value]:
        address = self.word_address(octet, column)
        rows = range(self.words_per_octet)
        return [(address + i * WORD_ROW).load(I32 * self._lanes) for i in rows]

    def scales(self, group: Value, column: Value) -> Value:
        stored = self._scale_address(group, column).load(self._scale_kind * self._lanes)
        if not self._packing.has_meta_scales:
            return floats.widen(stored)
        meta = (self._meta + group // GROUPS_PER_ROW * 4).load(I32).splat(self._lanes)
        # In 16-bit lanes, whose products are quicker; only the high half of each pair is kept.
        drops = (stored.cast("zext", I32) << 16).view(I16) * (meta << 16).view(I16)
        return ((meta & -65536) - drops.view(I32)).view(F32)

    def zeros(self, group: Value, column: Value) -> Value:
        """The code that stands for zero on an integer grid."""
        bits = self._packing.bits
        if not self._packing.has_zeros:
            return self._fn.const(I32 * self._lanes, 1 << (bits - 1))
        fields = self._zero_address(group, column).load(self._zero_kind * self._lanes)
        shift = (group % GROUPS_PER_ROW * bits).cast("trunc", I32).splat(self._lanes)
        return (fields.cast("zext", I32) >> shift) & (2**bits - 1)

    def group_of(self, row: Value) -> Value:
        return row // self._packing.group if self._packing.group else row * 0

    def prefetch_group(self, group: Value) -> None:
        """Fetches its scales, and its share of the zero points that four groups have in common."""
        for line in range(0, PANEL * self._scale_kind.size, 64):
            (self._scale_address(group, group * 0) + line).prefetch()
        if self._packing.has_zeros:
            self._zero_address(group, group % GROUPS_PER_ROW * 16).prefetch()

    def prefetch_later_group(self, group: Value) -> None:
        self.prefetch_group(group + _GROUPS_AHEAD)

    def prefetch_later_words(self, octet: Value, column: Value, columns: int) -> None:
        """For a loop that goes down the panel, and then on to the next."""
        ahead = self.word_address(octet, column) + _BYTES_AHEAD
        for row in range(self.words_per_octet):
            for line in range(0, 4 * columns, 64):
                (ahead + (row * WORD_ROW + line)).prefetch(self._keep)

    def level(self, words: list[Value], position: int, zeros: Value) -> Value:
        """The unscaled float32 value of one of an octet's inputs."""
        fn, packing = self._fn, self._packing
        word, place = divmod(position, OCTET // len(words))
        codes = words[word] >> (place % 2 * 16 + place // 2 * packing.bits)
        if packing.bits == 4 and self._lanes == 16:  # a permute reads only the low four bits
            table = packing.levels or (range(16) if packing.has_zeros else range(-8, 8))
            name = "llvm.x86.avx512.permvar.sf.512"
            levels = fn.call(name, F32 * 16, fn.vector(F32, table), codes)
            return levels - zeros.cast("sitofp", F32) if packing.has_zeros else levels
        if packing.levels:
            low, high = (
                fn.call("llvm.x86.avx2.permps", F32 * 8, fn.vector(F32, half), codes)
                for half in (packing.levels[:8], packing.levels[8:])
            )
            return (codes << 28 < 0).choose(high, low)
        return ((codes & (2**packing.bits - 1)) - zeros).cast("sitofp", F32)

    def values(self, octet: Value, column: Value) -> list[Value]:
        """The weights of an octet's eight inputs."""
        words, length, result = self.words(octet, column), self._packing.group, []
        for position in range(OCTET):
            if position == 0 or (length or OCTET) % OCTET:
                group = self.group_of(octet * OCTET + position)
                scales, zeros = self.scales(group, column), self.zeros(group, column)
            result.append(self.level(words, position, zeros) * scales)
        return result

    def _scale_address(self, group: Value, column: Value) -> Value:
        return self._scales + (group * PANEL + column) * self._scale_kind.size

    def _zero_address(self, group: Value, column: Value) -> Value:
        return self._zeros + (group // GROUPS_PER_ROW * PANEL + column) * self._zero_kind.size
