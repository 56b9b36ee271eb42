// The part of the image that a tile's windows cover, in shared memory. A pixel is a word, and a channel a byte.
#pragma once
#include "source.cuh"

// A reader takes this many neighbouring pixels at once, from a multiple of it.
constexpr int QUAD = 4;

// Reads an image of bytes. The rows of its source are image, channel and y.
template <class Source> struct StoredImage {
  using Fetched = Packet<typename Source::Element, QUAD>[CHANNELS];
  Source source;

  DEVICE void fetch(Fetched& fetched, u32 image, u32 y, u32 x, u32, u32 width) const {
#pragma unroll
    for (u32 channel = 0; channel < CHANNELS; ++channel)
      fetched[channel] = source.stored.template read<QUAD>(RowCoord<3, u32>{{image, channel, y}, width}, x);
  }

  DEVICE u32 channel_bytes(const Fetched& fetched, int channel) const { return fetched[channel].words[0]; }
};

// Computes the bytes with the epilogue of the pointwise problem that would have stored them.
template <class Quantizer> struct QuantizedImage {
  using Fetched = typename Quantizer::template Fetched<QUAD>[CHANNELS];
  Quantizer quantizer;

  DEVICE void fetch(Fetched& fetched, u32 image, u32 y, u32 x, u32 height, u32 width) const {
#pragma unroll
    for (u32 channel = 0; channel < CHANNELS; ++channel) {
      auto coord = quantizer.coord((image * CHANNELS + channel) * height + y, width > 0);
      fetched[channel] = quantizer.template fetch<QUAD>(coord, x);
    }
  }

  DEVICE u32 channel_bytes(const Fetched& fetched, int channel) const {
    typename Quantizer::Number unused[QUAD] = {};
    return quantizer.compute(fetched[channel], unused).words[0];
  }
};

template <class Reader> struct PatchLoader {
  static constexpr int QUADS_IN_ROW = PATCH_X / QUAD, QUADS = PATCH_Y * QUADS_IN_ROW;

  Reader reader;
  u32 height, width;
  // A pixel of padding, which has the zero point in each byte.
  u32 padding;

  // Bytes past the last channel repeat it. Their weights are 0.
  DEVICE uint4 pixels(const typename Reader::Fetched& fetched, u32 x, u32 row_width) const {
    u32 channels[4], words[QUAD];
#pragma unroll
    for (int channel = 0; channel < 4; ++channel)
      channels[channel] = channel < CHANNELS ? reader.channel_bytes(fetched, channel) : channels[CHANNELS - 1];
#pragma unroll
    for (int i = 0; i < QUAD; ++i) {
      u32 pair = i < 2 ? 0x5140 : 0x7362;
      u32 low = __byte_perm(channels[0], channels[1], pair), high = __byte_perm(channels[2], channels[3], pair);
      bool is_inside = x + (HAS_WHOLE_QUADS ? 0 : i) < row_width;
      words[i] = is_inside ? __byte_perm(low, high, i % 2 ? 0x7632 : 0x5410) : padding;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
  }

  // Loads the patch whose corner is at `top` and `left`, which wrap below zero in the padding. Each of the block's
  // first THREADS has the loads of BATCH quads in flight, and passes them to `store(quad, words)`.
  template <class Store> DEVICE void load(u32 image, u32 top, u32 left, Store store) const {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < QUADS; first += BATCH * THREADS) {
      typename Reader::Fetched fetched[BATCH];
      u32 xs[BATCH], row_widths[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        u32 quad = first + i * THREADS, y = top + quad / QUADS_IN_ROW, x = left + quad % QUADS_IN_ROW * QUAD;
        bool is_inside = (quad < QUADS) & (y < height) & (x < width);
        xs[i] = is_inside ? x : 0, row_widths[i] = is_inside ? width : 0;
        reader.fetch(fetched[i], image, y, xs[i], height, row_widths[i]);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < QUADS) store(first + i * THREADS, pixels(fetched[i], xs[i], row_widths[i]));
    }
  }
};
