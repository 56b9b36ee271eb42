//! `qconv2d` and `qlinear` describe the problems that their calls spell.

use qfuse::op::{Binary, Operand, Unary};
use qfuse::{DType, Quant, Result, Tensor, TensorDesc, qconv2d, qlinear};

fn zeros(dtype: DType, dims: &[usize]) -> Result<Tensor> {
    Tensor::zeros(TensorDesc::new(dtype, dims)?)
}

#[test]
fn a_convolution_with_everything() -> Result<()> {
    let problem = qconv2d(TensorDesc::new(DType::U8, &[1, 4, 9, 9])?, zeros(DType::U8, &[6, 2, 3, 2])?)
        .groups(2)
        .stride([2, 1])
        .dilation([1, 2])
        .uneven_padding([1, 0], [0, 2])
        .input_scale(0.5)
        .input_zero_point(7)
        .weight_scale(Tensor::new(&[6], &[0.25_f32; 6])?)
        .weight_zero_point(zeros(DType::U8, &[6])?)
        .bias(zeros(DType::S32, &[6])?)
        .then(Unary::HardSwish)
        .with(Binary::Mul, TensorDesc::new(DType::BF16, &[6, 1, 1])?)
        .residual(
            Operand::new(TensorDesc::channels_last(DType::U8, &[1, 6, 4, 9])?).quantized(Quant::new(2.0, 1)),
        )
        .sum(Quant::new(3.0, -2))
        .relu()
        .output_scale(4.0)
        .output_zero_point(-128)
        .output(DType::S8)?;
    assert_eq!(
        problem.to_string(),
        "conv g2mb1ic4oc6ih9oh4kh3sh2ph1iw9ow9kw2pw0dw1 u8:u8:s8 hardswish+mul+add+sum+relu layout=nchw pad_after=0x2 \
         src.scale=0.5 src.zp=7 wei.layout=nchw wei.zp=per:0 bias.type=s32 arg0.type=bf16 arg0.shape=6x1x1 \
         arg1.type=u8 arg1.layout=nhwc arg1.scale=2 arg1.zp=1 old0.scale=3 old0.zp=-2 dst.scale=4 dst.zp=-128"
    );
    Ok(())
}

#[test]
fn a_batched_product_of_two_activations() -> Result<()> {
    let queries = TensorDesc::new(DType::S8, &[2, 5, 8])?;
    let problem = qlinear(queries, TensorDesc::new(DType::S8, &[2, 7, 8])?.permuted(&[0, 2, 1])?)
        .input_scale(Tensor::new(&[5], &[0.5_f32; 5])?)
        .weight_scale(TensorDesc::new(DType::F32, &[1, 1, 1])?)
        .output_as(TensorDesc::strided(DType::F16, &[2, 5, 7], &[40, 8, 1])?)?;
    assert_eq!(
        problem.to_string(),
        "linear 2x5x8:2x8x7 s8:f16 src.scale=per:1 src.zp=0 wei.data=input wei.scale=per:tensor \
         wei.scale.data=input bias=none dst.strides=40x8x1"
    );
    Ok(())
}

#[test]
fn mistakes_are_named_at_the_end() -> Result<()> {
    let (matrix, list) = (TensorDesc::new(DType::S8, &[4, 4])?, Tensor::new(&[3], &[1_f32; 3])?);
    for (outcome, cause) in [
        (
            qconv2d(matrix, zeros(DType::S8, &[4])?).weight_scale(list.clone()).output(DType::S8),
            "must have 4 axes",
        ),
        (
            qlinear(matrix, matrix).weight_scale(list).output(DType::S8),
            "weights: the scales have the shape [1, 3]",
        ),
        (qlinear(matrix, matrix).output_scale(0.5).output(DType::F32), "result: f32 has no scale"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
