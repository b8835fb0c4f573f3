/* Restores the weights that compression.py has compressed. Each plane of a block is a flag and then its bytes, or a
 * flag and a `coded_plane`. */
#pragma once

#define BLOCK (1 << 17)
#define PLANES 8
#define PRECISION 12

/* The room that `decompress` needs: the output then stays a block behind the input, even if no plane has shrunk. */
#define RESTORING_BYTES(bytes) ((bytes) + BLOCK + ((bytes) / BLOCK + 1) * PLANES)

typedef struct {
  u32 start, bytes; /* of the compressed part, which ends the weights */
} compressed_part;

typedef struct __attribute__((packed)) {
  u16 firsts[257]; /* each byte has as many slots as suit its frequency */
  u32 state;       /* of rANS */
  u16 words[];
} coded_plane;

/* It returns the end of what it has read. */
static const u8 *decode_plane(const coded_plane *plane, u8 *out, const u8 *end) {
  u8 symbols[1 << PRECISION];
  for (u32 slot = 0, symbol = 0; slot < 1 << PRECISION; symbols[slot++] = symbol)
    while (plane->firsts[symbol + 1] <= slot) symbol++;
  u32 state = plane->state;
  const u16 *word = plane->words;
  for (; out < end; out += PLANES) {
    const u32 slot = state % (1 << PRECISION), symbol = *out = symbols[slot], first = plane->firsts[symbol];
    state = (plane->firsts[symbol + 1] - first) * (state >> PRECISION) + slot - first;
    if (state < 1 << 16) state = state << 16 | *word++;
  }
  return (const u8 *)word;
}

static void decompress(u8 *weights, u32 bytes, compressed_part part) {
  const u8 *in = __builtin_memmove(weights + RESTORING_BYTES(bytes) - part.bytes, weights + part.start, part.bytes);
  for (u32 start = part.start; start < bytes; start += BLOCK) {
    const u8 *end = weights + (bytes - start < BLOCK ? bytes : start + BLOCK);
    for (u8 *plane = weights + start; plane < weights + start + PLANES; plane++)
      if (*in++) in = decode_plane((const coded_plane *)in, plane, end);
      else for (u8 *out = plane; out < end; out += PLANES) *out = *in++;
  }
}
