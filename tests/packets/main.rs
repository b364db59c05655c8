//! Runs crafted packets through the eBPF object that ships, with `BPF_PROG_RUN`. What comes
//! out is compared, byte for byte, with packets whose checksums were computed from scratch.

mod cases;
mod cast;
mod cost;
mod hostile;
mod layouts;
mod lifetimes;
mod model;
mod races;
mod rig;
mod routed;
mod sequences;
mod shares;
mod stack;
mod test_run;
