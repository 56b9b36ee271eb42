//! The fuser's work grows as the graph does, whatever the graph's shape.

use qfuse::DType::S8;
use qfuse::Quant;
use qfuse::fuse::Fuser;
use qfuse::graph::Graph;
use qfuse::op::Unary;

use crate::net::Net;
use crate::networks::{ResNet, Spelling};

fn deep_network(nodes: usize) -> Graph {
    let (net, logits) = ResNet::build(Spelling::PairForEachReader, &[1, 1], &[nodes / 20]);
    net.graph(&[logits])
}

fn long_chain(nodes: usize) -> Graph {
    let mut net = Net::new(0);
    let x = net.float_input(&[2]);
    let y = (0..nodes).fold(x, |y, _| net.apply(Unary::Tanh, y));
    net.graph(&[y])
}

fn wide_fan(nodes: usize) -> Graph {
    let mut net = Net::new(0);
    let x = net.integer_input(&[2, 2]);
    let y = net.dense(x, 2);
    let readers = (0..nodes).map(|at| net.quantize(y, S8, Quant::new(1.0 + (at / 2) as f32, 0)).unwrap());
    let outputs: Vec<_> = readers.collect();
    net.graph(&outputs)
}

/// The quantize must move up through every view.
fn many_views(nodes: usize) -> Graph {
    let mut net = Net::new(0);
    let x = net.float_input(&[2, 3]);
    let y = (0..nodes).fold(x, |y, _| net.transpose(y, &[1, 0]).unwrap());
    let y = net.stored(y);
    net.graph(&[y])
}

fn views_between_functions(nodes: usize) -> Graph {
    let mut net = Net::new(0);
    let x = net.float_input(&[2, 3]);
    let y = (0..nodes / 2).fold(x, |y, _| {
        let y = net.apply(Unary::Neg, y);
        net.transpose(y, &[1, 0]).unwrap()
    });
    net.graph(&[y])
}

#[test]
fn ten_times_the_nodes_take_about_ten_times_the_attempts() {
    for shape in [deep_network, long_chain, wide_fan, many_views, views_between_functions] {
        let [small, large] = [120, 1200].map(|nodes| Fuser::new().fuse(&shape(nodes)).unwrap().attempts());
        assert!(large <= 11 * small, "{small} attempts became {large}");
    }
}
