//! The rules that only devices with qfuse's own kernels use. The reference checks each result against the graph as written.

use crate::fuse::Fuser;
use crate::graph::{Builder, Value};
use crate::op::{Binary, Reduction, Unary};
use crate::{DType, Result, Tensor, TensorDesc};

fn random(dims: &[usize], seed: u64) -> Result<Tensor> {
    Tensor::random(TensorDesc::new(DType::F32, dims)?, seed)
}

/// The operation and the result's type of each step, for a graph whose one input is `x`.
fn steps(builder: Builder, fuser: Fuser, x: Tensor) -> Result<Vec<(&'static str, DType)>> {
    let fused = fuser.aligning_rows(16).fuse(&builder.finish()?)?;
    fused.check(&[x])?;
    Ok(fused.graph().problems().map(|(_, problem)| (problem.op().name(), problem.dst().dtype())).collect())
}

/// A rotary embedding. `members` takes the features that stay positive and those that are negated.
fn rotary(members: impl Fn(&mut Builder, Value) -> Result<[Value; 2]>) -> Result<Vec<&'static str>> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 5, 3, 12])?;
    let x = builder.transpose(x, &[0, 2, 1, 3])?;
    let [kept, negated] = members(&mut builder, x)?;
    let negated = builder.unary(Unary::Neg, negated)?;
    let parts = [builder.reshape(negated, &[2, 3, 5, 6, 1])?, builder.reshape(kept, &[2, 3, 5, 6, 1])?];
    let turned = builder.concat(&parts, 4)?;
    let turned = builder.reshape(turned, &[2, 3, 5, 12])?;
    let sines = builder.constant(random(&[5, 12], 1)?)?;
    let y = builder.binary(Binary::Mul, turned, sines)?;
    let y = builder.binary(Binary::Add, y, x)?;
    builder.output("y", y)?;
    Ok(steps(builder, Fuser::new(), random(&[2, 5, 3, 12], 0)?)?.into_iter().map(|(op, _)| op).collect())
}

#[test]
fn a_rotary_embedding_of_neighbours_is_one_resampling() -> Result<()> {
    let sliced = |[first, second]: [usize; 2], step| {
        rotary(move |builder, x| {
            Ok([builder.slice(x, 3, first, 6, step)?, builder.slice(x, 3, second, 6, step)?])
        })
    };
    let unbound = rotary(|builder, x| {
        let pairs = builder.reshape(x, &[2, 3, 5, 6, 2])?;
        Ok([builder.slice(pairs, 4, 0, 1, 1)?, builder.slice(pairs, 4, 1, 1, 1)?])
    });
    for found in [sliced([0, 1], 2)?, sliced([1, 0], 2)?, unbound?] {
        assert_eq!(found, ["resample"]);
    }
    assert!(sliced([0, 6], 1)?.contains(&"concat"), "halves are no neighbours");
    Ok(())
}

#[test]
fn merged_float_layers_are_narrowed_only_if_each_may_be() -> Result<()> {
    for (masks, expected) in
        [([false, false], DType::F16), ([false, true], DType::F32), ([true, false], DType::F32)]
    {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::F32, &[3, 8])?;
        for (layer, is_mask) in (0..).zip(masks) {
            let weights = builder.constant(random(&[8, 4], layer)?)?;
            let bias = builder.constant(Tensor::new(&[4], &[if is_mask { -1e9_f32 } else { 0.5 }; 4])?)?;
            let y = builder.matmul(x, weights, Some(bias))?;
            let y =
                if is_mask { builder.softmax(y, 1)? } else { builder.reduce(Reduction::Mean, y, &[1])? };
            builder.output(format!("y{layer}"), y)?;
        }
        let found = steps(builder, Fuser::new().float(DType::F16), random(&[3, 8], 2)?)?;
        assert_eq!((found[0], found.len()), (("linear", expected), 3), "{masks:?}");
    }
    Ok(())
}
