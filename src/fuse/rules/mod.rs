//! The built-in rules, and the order that they run in.

mod activations;
mod attention;
mod chains;
mod concats;
mod constants;
mod conversions;
mod dynamic;
mod float_projections;
mod folding;
mod gates;
mod heads;
mod inspect;
mod masks;
mod movement;
mod norms;
mod packed;
mod padding;
mod patches;
mod paths;
mod permutations;
mod products;
mod projections;
mod reindex;
mod rotary;
mod row_scales;
mod slices;

pub(super) use conversions::{clip_above_quantize, merge_equal};
pub(super) use float_projections::merge_float_projections;
pub(super) use movement::rounding_above_view;
pub(super) use patches::patches_to_channels;
pub(super) use projections::merge_projections;
pub(super) use slices::conv_of_whole;

use super::Rule;

/// Each stage runs to a fixed point. Within a stage, the rules are tried in order.
///
/// `fuses_chains` is false for the unfused baseline, and `gathers_rows` for a device whose gathers run on the host.
/// `has_own_kernels` is false where oneDNN runs the graph.
pub(super) fn stages(fuses_chains: bool, gathers_rows: bool, has_own_kernels: bool) -> [Vec<Rule>; 4] {
    let early_folding = || vec![constants::inline(), constants::view(), constants::fold_all_but_weights()];
    let late_folding = vec![constants::inline(), constants::view(), constants::fold(), constants::scalar()];

    // These match subgraphs of single functions, so they must run before any chains form.
    let composites = vec![
        norms::name_norm(),
        row_scales::name_absmax(),
        dynamic::dynamic_scale(),
        conversions::dequantize_into_gather(),
    ];
    // Quantizes move up a stage before dequantizes move down. Otherwise the two would swap places at a view.
    let hoisting = vec![
        movement::quantize_above_view(),
        padding::quantize_above_pad(),
        attention::transpose_of_matrices(),
        masks::expand_mask_last(),
        masks::mask_below_reshape(),
    ];
    let read_integers = vec![
        conversions::drop_identity(),
        movement::dequantize_below_view(),
        movement::view_of_weights(),
        movement::resample_of_weights(),
        conversions::dequantize_into_operand(),
        products::integer_product(),
        movement::dequantize_below_selection(),
    ];
    let fusion = if fuses_chains {
        vec![
            activations::name_activation(),
            products::fold_scale(),
            products::fold_bias(),
            chains::pointwise_run(),
            chains::post_op(),
            chains::trailing_chain(),
            chains::inline_term(),
            movement::chain_above_view(),
            gates::gated_linear(),
            gates::slice_of_linear(),
            packed::split_projections(),
            row_scales::inline_row_factor(),
        ]
    } else {
        vec![products::scale_and_bias_alone(), chains::quantize_alone()]
    };
    let if_fusing = |rules| if fuses_chains { rules } else { Vec::new() };
    let if_gathering = |rules| if_fusing(if gathers_rows { rules } else { Vec::new() });
    let permutations =
        if_gathering(vec![permutations::permute_rows(), permutations::quantize_above_gather()]);
    let attention = vec![
        attention::attention(),
        attention::windowed_attention(),
        attention::attention_of_split_heads(),
        heads::grouped_heads(),
        masks::keys_fastest(),
        movement::range_above_view(),
    ];
    let write_integers = vec![products::integer_bias(), movement::quantize_above_selection()];
    [
        [
            early_folding(),
            composites,
            permutations,
            hoisting,
            if_fusing(Vec::from_iter(has_own_kernels.then(rotary::turn_pairs))),
            if_fusing(vec![concats::quantize_above_concat(), rotary::negation_below_concat()]),
        ]
        .concat(),
        [
            early_folding(),
            read_integers,
            padding::pad_into_conv().into(),
            if_fusing(vec![attention::scale_after_product(), masks::mask_run()]),
        ]
        .concat(),
        [late_folding, fusion, write_integers].concat(),
        [
            vec![movement::plain_max_pool()],
            if_fusing(attention),
            if_gathering(vec![permutations::reshape_above_norm()]),
        ]
        .concat(),
    ]
}
