// Which tiles a block computes, in which order, and which pixels their rows are.
#pragma once
#include "wgmma/block.cuh"

// Rows are positions in a grid of PITCH_Y x PITCH_X for each image. That is the result's own size, unless a patch
// is loaded: then the grid includes the padding, so that every tap is the same rows further on.
template <class L> struct Pixel {
  u32 image, y, x;

  DEVICE explicit Pixel(u32 position)
      : image(position / (L::PITCH_Y * L::PITCH_X)), y(position / L::PITCH_X % L::PITCH_Y), x(position % L::PITCH_X) {}

  DEVICE bool is_result() const { return y < L::RESULT_Y && x < L::RESULT_X; }
  DEVICE u32 row() const { return (image * L::RESULT_Y + y) * L::RESULT_X + x; }

  // Each of the first HEAD and last TAIL windows along an axis meets the padding in its own way.
  DEVICE int border() const {
    auto along = [](int at, int size, int head, int tail) {
      return least(at, head) + least(greatest(at - (size - 1 - tail), 0), tail);
    };
    return along(y, L::RESULT_Y, L::HEAD_Y, L::TAIL_Y) * (L::HEAD_X + L::TAIL_X + 1) +
           along(x, L::RESULT_X, L::HEAD_X, L::TAIL_X);
  }
};

struct Tile {
  u32 first_position, column_tile;
};

struct Grid {
  // Tiles down the result, counting those that share their weights by multicast as one.
  u32 down;
  u32 backwards;
};

// Blocks stay resident and go round by round. In a round each team has a turn: SWEEP tiles side by side.
// The rings carry a round's tiles column by column, then layer by layer, then team by team.
struct Schedule {
  static constexpr u32 TURNS_ACROSS = ACROSS / SWEEP;
  Grid grid;
  u32 turns;

  DEVICE static u32 cluster() { return blockIdx.x / CLUSTER; }
  DEVICE static u32 clusters() { return gridDim.x / CLUSTER; }

  DEVICE explicit Schedule(Grid grid)
      : grid(grid), turns(SPLIT_K > 1 ? 1 : divide_up(grid.down * TURNS_ACROSS - cluster(), clusters())) {}

  // The last round may not have a turn for every team.
  DEVICE u32 teams_in_round(u32 first_turn) const { return least<u32>(TEAMS, turns - first_turn); }

  // Tiles that run together lie in a band of BAND rows, so that they share both operands in L2.
  DEVICE Tile tile(u32 turn, u32 column) const {
    u32 index = cluster() + turn * clusters();
    u32 top = index / (BAND * TURNS_ACROSS) * BAND, inside = index % (BAND * TURNS_ACROSS);
    u32 height = BAND == 1 ? 1 : least<u32>(grid.down - top, BAND), row = top + inside % height;
    if (grid.backwards) row = grid.down - 1 - row;
    if constexpr (MULTICAST > 1) row = row * MULTICAST + rank_in_cluster();
    return {row * TILE_M, (RESIDENT ? cluster() % TURNS_ACROSS : inside / height) * SWEEP + column};
  }

  // Calls `visit(layer, operands, tile)` in the rings' order, for the rounds that start before turn `end`.
  template <class Params, class Visit>
  DEVICE void for_each_pass(const Params& params, u32 end, u32 most_teams, Visit visit) const {
    for (u32 first = 0; first < end; first += TEAMS) {
      u32 last = first + least(most_teams, teams_in_round(first));
#pragma unroll 1
      for (u32 column = 0; column < SWEEP; ++column) {
#if HAS_BEFORE && !TWINS
#pragma unroll 1
        for (u32 turn = first; turn < last; ++turn) visit(Before(), params.before, tile(turn, column));
#endif
#pragma unroll 1
        for (u32 turn = first; turn < last; ++turn) visit(Main(), params.main, tile(turn, column));
      }
    }
  }

  // This block's share of the summed axis.
  DEVICE static u32 split() { return SPLIT_K > 1 ? rank_in_cluster() : 0; }
  template <class Layer> DEVICE static u32 first_load() { return split() * Layer::LOADS / SPLIT_K; }
  template <class Layer> DEVICE static u32 loads() {
    return (split() + 1) * Layer::LOADS / SPLIT_K - first_load<Layer>();
  }
};

// One team's place in the rings' order, while it computes one tile.
struct Turn {
  u32 round_start, team, teams, column;
  bool is_last_round;

  // The number of its first item in a ring that carries `all` for each tile: `earlier`, then its `own`.
  DEVICE u32 item(u32 all, u32 earlier, u32 own) const {
    return (round_start * SWEEP + column * teams) * all + teams * earlier + team * own;
  }

  DEVICE u32 kept_item(u32 all, u32 earlier) const { return column * all + earlier; }

  // Teams take the tensor cores one after another, so one team's epilogue hides behind the others' sums.
  // The order also keeps a team from waiting on a ring that is more than a lap behind it.
  static constexpr int MEETING = 2 * TEAM_WARPS * WARP;

  template <class Layer> DEVICE void begin() const {
    bool opens_round = Layer::INDEX == 0 && column == 0;
    if (TEAMS > 1 && (team > 0 || (opens_round ? round_start > 0 : teams > 1))) await<MEETING>(1 + team);
  }

  template <class Layer> DEVICE void end() const {
    bool closes_round = Layer::INDEX == STREAMED_LAYERS - 1 && column == SWEEP - 1, wraps = team + 1 == teams;
    if (TEAMS > 1 && (!wraps || (closes_round ? !is_last_round : teams > 1))) signal<MEETING>(wraps ? 1 : 2 + team);
  }
};
