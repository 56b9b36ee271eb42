//! qfuse as an inference engine uses it: on borrowed memory and streams, under load, and from C.
//!
//! Tests that need a GPU are ignored until they are asked for: `cargo test --test engine -- --ignored cuda`. So are
//! those that need `valgrind` or `cmake`.

/// Makes a module of tests, one for each device, from a function of a `DeviceKind`.
macro_rules! on_devices {
    ($test:ident: $($device:ident),+) => {
        mod $test {
            $(on_devices!(@$device $test);)+
        }
    };
    (@reference $test:ident) => { on_devices!(@test reference Reference $test); };
    (@cpu $test:ident) => { on_devices!(@test cpu Cpu $test); };
    (@cuda $test:ident) => { on_devices!(@test cuda Cuda $test "needs an NVIDIA GPU"); };
    (@intel $test:ident) => { on_devices!(@test intel Intel $test "needs an Intel GPU, or oneDNN's SYCL build"); };
    (@test $name:ident $kind:ident $test:ident $($reason:literal)?) => {
        #[test]
        $(#[ignore = $reason])?
        fn $name() {
            let kind = qfuse::DeviceKind::$kind;
            let _turn = (kind == qfuse::DeviceKind::Cuda).then(crate::support::gpu_turn);
            super::$test(kind);
        }
    };
}

mod borrowing;
mod c;
mod driver;
mod host;
mod load;
mod mock;
mod streams;
mod support;
