//! Older verifiers allow a chain of calls less stack than this machine's may.

use std::{collections::BTreeSet, fs, path::Path};

use aya_obj::{Object, generated::bpf_insn};

/// The kernel allows 512, and the rest is kept for later features.
const LIMIT: u32 = 399;
/// What Linux 6.6 rounds each frame up to.
const GRAIN: u32 = 32;
const FRAME_POINTER: u8 = 10;

fn callee(code: &[bpf_insn], at: usize) -> Option<usize> {
    const CALL: u8 = 0x85;
    let is_local_call = code[at].code == CALL && code[at].src_reg() == 1;
    is_local_call.then(|| (at + 1).strict_add_signed(code[at].imm as isize))
}

/// How far below the frame pointer an instruction loads, stores or takes an address.
fn reach(code: &[bpf_insn], at: usize) -> i32 {
    const MOVE_REGISTER: u8 = 0xbf;
    const ADD_NUMBER: u8 = 0x07;
    let step = &code[at];
    if step.code == MOVE_REGISTER && step.src_reg() == FRAME_POINTER {
        let is_offset = |next: &&bpf_insn| next.code == ADD_NUMBER && next.dst_reg() == step.dst_reg();
        return code[at..].iter().find(is_offset).map_or(0, |next| -next.imm);
    }
    if [step.src_reg(), step.dst_reg()].contains(&FRAME_POINTER) { -i32::from(step.off) } else { 0 }
}

fn deepest_chain(code: &[bpf_insn], starts: &BTreeSet<usize>, start: usize) -> u32 {
    let body = start..starts.range(start + 1..).next().copied().unwrap_or(code.len());
    let frame = body.clone().map(|at| reach(code, at)).fold(1, i32::max).unsigned_abs();
    let callees: BTreeSet<_> = body.filter_map(|at| callee(code, at)).collect();
    let below = callees.into_iter().map(|callee| deepest_chain(code, starts, callee)).max();
    frame.next_multiple_of(GRAIN) + below.unwrap_or(0)
}

#[test]
fn every_chain_of_calls_fits_the_stack_of_linux_6_6() {
    fits_the_stack(&lab::paths::ebpf_object());
    fits_the_stack(&lab::paths::bursts_object());
}

fn fits_the_stack(file: &Path) {
    let mut object = Object::parse(&fs::read(file).unwrap()).unwrap();
    object.relocate_calls(&object.functions.keys().map(|&(section, _)| section).collect()).unwrap();
    assert!(!object.programs.is_empty());
    for (name, program) in &object.programs {
        let code = &object.functions[&program.function_key()].instructions;
        let starts = (0..code.len()).filter_map(|at| callee(code, at)).collect();
        let depth = deepest_chain(code, &starts, 0);
        println!("{name}: {depth} bytes");
        assert!((2 * GRAIN..=LIMIT).contains(&depth), "{name} needs {depth} bytes of stack");
    }
}
