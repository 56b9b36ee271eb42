//! What must hold in a server that runs for months.

use std::alloc::{GlobalAlloc, Layout, System};
use std::any::Any;
use std::cell::Cell;
use std::process::Command;
use std::{iter, thread};

use qfuse::{Bounds, DType, Device, DeviceKind, ErrorKind, Problem, TensorDesc, View, ViewMut};

use crate::driver::{driver, engine_stream};
use crate::support::{BLOCK, Memory, SMALL, in_own_process, prepare, run_once};

const REPEATS: usize = 10_000;

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the conditions are this function's own.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// With one thread on the processor, so that the test's own threads see all of the work.
fn open(kind: DeviceKind) -> Device {
    if kind == DeviceKind::Cpu { Device::cpu_with_threads(1) } else { Device::new(kind) }.unwrap()
}

fn layer(kind: DeviceKind) -> &'static str {
    if kind == DeviceKind::Cuda { BLOCK } else { SMALL }
}

on_devices!(a_run_allocates_nothing: cpu, cuda);
fn a_run_allocates_nothing(kind: DeviceKind) {
    let device = open(kind);
    let stream = device.stream().unwrap();
    for text in [
        BLOCK,
        "conv g32mb1ic32oc32ih8oh8kh3ph1 s8 hardswish",
        "linear 128x256:256x128 s8:bf16 gelu src.scale=per:0 src.scale.data=input",
        "silu_and_mul 4x64 bf16",
        "pool mb1ic16ih8oh4kh2sh2 u8",
        "softmax 4x100 f32",
        "attention 5x90x8:5x8x90:5x90x8 f32",
    ] {
        let unprepared = ALLOCATIONS.get();
        let prepared = prepare(&device, text);
        let mut memory = Memory::new(&device, &prepared, 0);
        let mut inputs: Vec<_> = memory.inputs.iter().map(|input| input.view()).collect();
        let before = ALLOCATIONS.get();
        assert!(before > unprepared, "the counter is not counting");
        for _ in 0..3 {
            let (desc, start) = (*memory.result.desc(), memory.result.view_mut().as_mut_ptr());
            // SAFETY: each pointer is that of a buffer of its description.
            let dst = unsafe {
                inputs[0] = View::from_raw(&device, inputs[0].as_ptr(), *inputs[0].desc()).unwrap();
                ViewMut::from_raw(&device, start, desc).unwrap()
            };
            prepared.run(&stream, &inputs, dst, memory.workspace.view_mut()).unwrap();
        }
        assert_eq!(ALLOCATIONS.get(), before, "{text}");
        memory.checked(prepared.problem(), &stream);
    }
}

on_devices!(eight_threads_share_an_operator: reference, cpu, cuda, intel);
fn eight_threads_share_an_operator(kind: DeviceKind) {
    let device = open(kind);
    let (prepared, stream) = (prepare(&device, SMALL), device.stream().unwrap());
    // Calls alternate between inputs, so that a result which is stale or another thread's shows.
    let cases = [0, 1, 2].map(|seed| {
        let mut memory = Memory::new(&device, &prepared, seed);
        memory.run(&prepared, &stream);
        (memory.checked(prepared.problem(), &stream), memory.inputs)
    });
    assert!(cases[0].0 != cases[1].0 && cases[1].0 != cases[2].0);
    let calls = |first: usize| {
        let (stream, mut own) = (device.stream().unwrap(), Memory::new(&device, &prepared, 0));
        for (expected, inputs) in cases.iter().cycle().skip(first).take(REPEATS) {
            let inputs = [inputs[0].view(), inputs[1].view()];
            prepared.run(&stream, &inputs, own.result.view_mut(), own.workspace.view_mut()).unwrap();
            assert_eq!(&stream.download(own.result.view()).unwrap(), expected);
        }
    };
    thread::scope(|scope| (0..8).for_each(|first| _ = scope.spawn(move || calls(first))));
}

/// What malloc has handed out: to Rust, to oneDNN and to the driver.
fn host_bytes() -> usize {
    #[repr(C)]
    struct Statistics([usize; 10]);
    unsafe extern "C" {
        safe fn mallinfo2() -> Statistics;
    }
    let Statistics([_, _, _, _, mapped, _, _, in_heaps, ..]) = mallinfo2();
    mapped + in_heaps
}

fn gpu_bytes() -> usize {
    let (mut free, mut total) = (0_usize, 0_usize);
    // SAFETY: the signature is that of cuda.h.
    unsafe { driver!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) };
    total - free
}

on_devices!(cycles_leave_memory_flat: reference, cpu, cuda);
fn cycles_leave_memory_flat(kind: DeviceKind) {
    in_own_process(
        |_| {},
        || {
            let (problem, first): (Problem, _) = (SMALL.parse().unwrap(), open(kind));
            let config = first.configurations(&problem, &Bounds::default()).unwrap().swap_remove(0);
            // As in a server, other memory is in use. The driver would otherwise unmap its last page in each cycle.
            let _resident = first.zeros(problem.dst().desc).unwrap();
            let cycle = |_| {
                let device = open(kind);
                let (prepared, stream) =
                    (device.prepare_with(&problem, &config).unwrap(), device.stream().unwrap());
                Memory::new(&device, &prepared, 0).run(&prepared, &stream);
                stream.wait().unwrap();
            };
            let has_gpu = (kind == DeviceKind::Cuda).then(engine_stream).is_some();
            let in_use = || [host_bytes(), if has_gpu { gpu_bytes() } else { 0 }];
            (0..200).for_each(cycle);
            let before = in_use();
            (0..REPEATS).for_each(cycle);
            let after = in_use();
            println!("host and GPU bytes: {before:?} before, {after:?} after");
            // The smallest block of either allocator, leaked in each cycle, would be 32 and 512 bytes.
            assert!(after[0] < before[0] + 16 * REPEATS && after[1] <= before[1]);
        },
    );
}

/// Gives the process 4 GiB of addresses, so that it runs out before the machine does.
fn limit_addresses(command: &mut Command) {
    const ADDRESS_SPACE: i32 = 9;
    unsafe extern "C" {
        safe fn setrlimit(resource: i32, limits: &[u64; 2]) -> i32;
    }
    let limit = || match setrlimit(ADDRESS_SPACE, &[4 << 30; 2]) {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: it makes one system call.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command.env("RAYON_NUM_THREADS", "2"), limit) };
}

on_devices!(smaller_work_runs_after_host_memory_ran_out: reference, cpu);
fn smaller_work_runs_after_host_memory_ran_out(kind: DeviceKind) {
    in_own_process(limit_addresses, || {
        let (device, huge) = (open(kind), TensorDesc::new(DType::U8, &[5 << 30]).unwrap());
        assert_eq!(device.zeros(huge).unwrap_err().kind(), ErrorKind::OutOfMemory);
        run_once(&device, SMALL);
    });
}

on_devices!(smaller_work_runs_after_gpu_memory_ran_out: cuda);
fn smaller_work_runs_after_gpu_memory_ran_out(kind: DeviceKind) {
    let (device, large) = (open(kind), "linear 2x8192:8192x8192 s8 add");
    // Both kernels are loaded, so only memory is at stake.
    let _loaded = [large, SMALL].map(|text| prepare(&device, text).implementation());
    let zeros = |bytes: usize| device.zeros(TensorDesc::new(DType::U8, &[bytes]).unwrap());
    let (spare, mut hoard) = (zeros(16 << 20).unwrap(), Vec::new());
    for bytes in [1 << 30, 16 << 20] {
        hoard.extend(iter::from_fn(|| zeros(bytes).ok()));
        assert_eq!(zeros(bytes).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    drop(spare);
    assert_eq!(device.prepare(&large.parse().unwrap()).unwrap_err().kind(), ErrorKind::OutOfMemory);
    run_once(&device, SMALL);
    drop(hoard);
    device.prepare(&large.parse().unwrap()).unwrap();
}

on_devices!(handles_go_in_any_order_with_work_queued: reference, cpu, cuda, intel);
fn handles_go_in_any_order_with_work_queued(kind: DeviceKind) {
    for order in 0..24 {
        let device = open(kind);
        let (prepared, stream) = (prepare(&device, layer(kind)), device.stream().unwrap());
        let mut memory = Memory::new(&device, &prepared, 0);
        memory.run(&prepared, &stream);
        let expected = memory.checked(prepared.problem(), &stream);
        memory.result = device.zeros(*expected.desc()).unwrap();
        (0..20).for_each(|_| memory.run(&prepared, &stream));

        let Memory { inputs, result, workspace, .. } = memory;
        let reader = device.stream().unwrap();
        let mut handles: Vec<Box<dyn Any>> =
            vec![Box::new(device), Box::new(prepared), Box::new(stream), Box::new((inputs, workspace))];
        // The digits of `order`, in a base that shrinks, pick each permutation once.
        (1..=4).rev().fold(order, |digits, left| {
            handles.remove(digits % left);
            digits / left
        });
        assert_eq!(reader.download(result.view()).unwrap(), expected, "order {order}");
    }
}
