//! The simulator's command line.

use std::env;
use std::process::ExitCode;

use sateen_simulator::{Safeguard, run, run_all};

const USAGE: &str = "usage: cargo simulate [--seeds N] [--first SEED] [--trace] \
                     [--without duplicates|fencing|catch-up|whole-steps]

  --seeds N      how many seeds to run (1000)
  --first SEED   the first of them (0)
  --trace        run only the first, and print what happens
  --without X    switch a safeguard off, to see it missed";

struct Options {
    seeds: u64,
    first: u64,
    is_traced: bool,
    off: Option<Safeguard>,
}

fn parse(mut words: impl Iterator<Item = String>) -> Option<Options> {
    let mut it = Options { seeds: 1000, first: 0, is_traced: false, off: None };
    while let Some(flag) = words.next() {
        match flag.as_str() {
            "--seeds" => it.seeds = words.next()?.parse().ok().filter(|&seeds| seeds > 0)?,
            "--first" => it.first = words.next()?.parse().ok()?,
            "--trace" => it.is_traced = true,
            "--without" => match words.next()?.as_str() {
                "duplicates" => it.off = Some(Safeguard::Duplicates),
                "fencing" => it.off = Some(Safeguard::Fencing),
                "catch-up" => it.off = Some(Safeguard::CatchUp),
                "whole-steps" => it.off = Some(Safeguard::WholeSteps),
                _ => return None,
            },
            _ => return None,
        }
    }
    it.first.checked_add(it.seeds).map(|_| it)
}

fn main() -> ExitCode {
    let Some(Options { seeds, first, is_traced, off }) = parse(env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let outcome = match is_traced {
        true => run(first, off, true),
        false => run_all(first..first + seeds, off),
    };
    match outcome {
        Ok(tally) => {
            println!("{tally}no violation");
            ExitCode::SUCCESS
        }
        Err(violation) => {
            println!("{violation}\nto watch it, add: --first {} --trace", violation.seed);
            ExitCode::FAILURE
        }
    }
}
