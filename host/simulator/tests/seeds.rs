use sateen_simulator::{Event, Safeguards, run, run_all};

#[test]
fn a_thousand_seeds_exercise_everything_and_violate_nothing() {
    let tally = run_all(0..1000, Safeguards::ALL).unwrap_or_else(|it| panic!("{it}"));
    println!("{tally}");
    for event in Event::ALL {
        assert!(tally[event] > 0, "no seed has exercised {event:?}");
    }
}

#[test]
fn a_seed_repeats_exactly() {
    let runs = || Vec::from_iter((0..20).map(|seed| run(seed, Safeguards::ALL, false)));
    let first = runs();
    assert_eq!(first, std::thread::spawn(runs).join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// The first violation, which its seed must repeat, and which must be gone with all safeguards.
fn missed(safeguards: Safeguards) -> String {
    let violation = run_all(0..1000, safeguards).expect_err("no seed has missed the safeguard");
    assert_eq!(run(violation.seed, safeguards, false).as_ref(), Err(&violation));
    assert!(run(violation.seed, Safeguards::ALL, false).is_ok());
    violation.to_string()
}

#[test]
fn it_notices_when_duplicates_are_not_detected() {
    println!("{}", missed(Safeguards { duplicates: false, ..Safeguards::ALL }));
}

#[test]
fn it_notices_when_an_old_owner_is_not_fenced() {
    println!("{}", missed(Safeguards { fencing: false, ..Safeguards::ALL }));
}

#[test]
fn it_notices_when_a_learner_does_not_catch_up() {
    println!("{}", missed(Safeguards { catch_up: false, ..Safeguards::ALL }));
}
