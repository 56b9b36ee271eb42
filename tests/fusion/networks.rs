//! Whole networks, small enough for the reference, with quantizes placed as each exporter places them.

use qfuse::DType::S8;
use qfuse::Quant;
use qfuse::graph::Value;
use qfuse::op::{Pooling, Reduction, Unary};

use crate::net::{Checked, Net, window};

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// A quantize and a dequantize after every operation. A relu is implied by the range of the quantize after it.
    Everywhere,
    /// The same, with a separate quantize and dequantize for each reader.
    PairForEachReader,
    /// Roundings only before products: none between conv and add, and the max pool in floats.
    BeforeProducts,
}

pub struct ResNet {
    pub net: Net,
    spelling: Spelling,
}

const POSITIVE: Quant = Quant::new(0.021, -128);

impl ResNet {
    /// `kernels` are those of one block, and `stages` the number of blocks at each size.
    pub fn build(spelling: Spelling, kernels: &[usize], stages: &[usize]) -> (Net, Value) {
        let mut this = Self { net: Net::new(7), spelling };
        let image = this.net.float_input(&[1, 3, 16, 16]);
        let image = this.net.rounded(image);
        let x = this.net.layer(image, 4, 7, 2);
        let x = if spelling == Spelling::BeforeProducts { this.relu(x) } else { this.positive(x) };
        let mut x = this.net.pool(Pooling::Max, x, window(3, 2), false).unwrap();
        for (stage, &blocks) in stages.iter().enumerate() {
            for block in 0..blocks {
                x = this.block(x, kernels, block == 0 && (stage > 0 || kernels.len() > 2));
            }
        }
        let x = this.positive(x);
        let x = this.net.reduce(Reduction::Mean, x, &[2, 3]).unwrap();
        let x = this.optional_rounding(x);
        let x = this.net.reshape(x, &[1, 4]).unwrap();
        let x = this.net.rounded(x);
        let logits = this.net.dense(x, 10);
        let logits = this.optional_rounding(logits);
        (this.net, logits)
    }

    fn optional_rounding(&mut self, x: Value) -> Value {
        if self.spelling == Spelling::BeforeProducts { x } else { self.net.rounded(x) }
    }

    fn relu(&mut self, x: Value) -> Value {
        if self.spelling == Spelling::BeforeProducts { self.net.apply(Unary::Relu, x) } else { x }
    }

    fn positive(&mut self, x: Value) -> Value {
        self.net.rounded_to(x, S8, POSITIVE)
    }

    fn block(&mut self, input: Value, kernels: &[usize], projects: bool) -> Value {
        let x = self.positive(input);
        let mut shortcut =
            if self.spelling == Spelling::PairForEachReader { self.positive(input) } else { x };
        let mut y = self.net.layer(x, 4, kernels[0], 1);
        for &kernel in &kernels[1..] {
            y = self.relu(y);
            y = self.positive(y);
            y = self.net.layer(y, 4, kernel, 1);
        }
        let y = self.optional_rounding(y);
        if projects {
            shortcut = self.net.layer(shortcut, 4, 1, 1);
            shortcut = self.net.rounded(shortcut);
        }
        let sum = self.net.add(y, shortcut);
        self.relu(sum)
    }
}

fn count(fused: &Checked, test: impl Fn(&str) -> bool) -> usize {
    fused.steps().iter().filter(|step| test(step)).count()
}

#[test]
fn resnets_are_their_convs_and_four_more_kernels() {
    for spelling in [Spelling::Everywhere, Spelling::PairForEachReader, Spelling::BeforeProducts] {
        for (kernels, stages, steps, adds) in
            [(&[3, 3][..], [2; 4], 24, 8), (&[1, 3, 1], [3, 4, 6, 3], 57, 16)]
        {
            let (net, logits) = ResNet::build(spelling, kernels, &stages);
            let fused = net.fuse(&[logits]);
            assert_eq!(fused.steps().len(), steps, "{}", fused.fused.graph());
            assert_eq!(count(&fused, |step| step.starts_with("conv") && step.contains("add")), adds);
            assert_eq!(count(&fused, |step| step.ends_with("f32")), 1, "only the logits are floats");
            assert_eq!(fused.declined(), [""; 0]);
        }
    }
}
