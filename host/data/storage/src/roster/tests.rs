use sateen_model::{Amend, Pieces, Progress, Take, VersionId};

use super::*;

const BOUNDED: Mode = Mode::Bounded { staleness: 2 };

fn trainer(instance: u32) -> Trainer {
    Trainer { id: TrainerId { group: 0, instance }, incarnation: 1 }
}

fn again(instance: u32) -> Trainer {
    Trainer { incarnation: 2, ..trainer(instance) }
}

/// All have connected.
fn roster(mode: Mode, trainers: u32) -> Roster {
    let ids = Vec::from_iter((0..trainers).map(|instance| trainer(instance).id));
    let mut roster = Roster::new(mode, &ids, &Position::default());
    (0..trainers).for_each(|instance| _ = roster.tell(Request::Admit(trainer(instance))));
    roster
}

fn piece(number: impl Into<Option<u64>>, step: u64) -> Option<Reply> {
    Some(Reply::Piece { number: number.into(), step })
}

fn ended(step: u64) -> Option<Reply> {
    Some(Reply::Ended { step, switch: 0 })
}

fn amend(trainer: Trainer, turn: u64) -> Request {
    Request::Amend(Amend { trainer, turn, pushes: 0..1, dropped: None }.into())
}

impl Roster {
    fn tell(&mut self, request: Request) -> Option<Reply> {
        self.ask(&request).unwrap()
    }

    fn end(&mut self, trainer: Trainer, ended: u64) -> Result<Option<Reply>, Refusal> {
        self.ask(&Request::End(trainer, Progress::at(ended)))
    }

    /// Of two pieces.
    fn next(&mut self, trainer: Trainer, done: Option<u64>, has_pushed: bool) -> Option<Reply> {
        let pieces = Pieces { name: "data".into(), size: 2, piece: 1, epochs: 1 };
        self.tell(Request::Take(Take {
            trainer,
            turn: 1,
            pieces,
            hand: sateen_model::Hand::after(done),
            has_pushed,
        }))
    }

    /// Applies what is due, and returns who counted in it.
    fn apply(&mut self) -> Option<Vec<u32>> {
        self.close_if_due();
        let closing = self.closing()?.clone();
        self.applied(closing.key());
        Some(closing.trainers.iter().map(|trainer| trainer.id.instance).collect())
    }
}

#[test]
fn a_repeated_end_counts_once() {
    let mut it = roster(Mode::Sync, 2);
    assert_eq!([it.end(trainer(0), 1), it.end(trainer(0), 1)], [Ok(None), Ok(None)]);
    assert_eq!(it.apply(), None);
    it.end(trainer(1), 1).unwrap();
    assert_eq!(it.apply(), Some(vec![0, 1]));
    assert_eq!((it.end(trainer(1), 1), it.apply()), (Ok(ended(1)), None));
}

#[test]
fn a_step_cannot_be_skipped_or_begun_early() {
    let mut it = roster(Mode::Sync, 2);
    assert!(it.end(trainer(0), 2).is_err());
    assert!(it.end(trainer(0), 0).is_err());
    assert!(it.end(trainer(2), 1).is_err());
    it.end(trainer(0), 1).unwrap();
    assert!(it.end(trainer(0), 2).is_err());
}

#[test]
fn a_step_waits_for_a_trainer_that_will_be_back_and_refuses_its_last_life() {
    let mut it = roster(Mode::Sync, 2);
    it.end(trainer(0), 1).unwrap();
    it.tell(Request::Exit { trainer: trainer(1), leaves: false, retracts: false });
    assert_eq!((it.apply(), it.tell(Request::Admit(again(1)))), (None, Some(Reply::Step(0))));
    assert!(matches!(it.end(trainer(1), 1), Err(Refusal::Fenced(_))));
    it.end(again(1), 1).unwrap();
    assert_eq!(it.closing().unwrap().trainers, [trainer(0), again(1)]);
}

#[test]
fn a_rank_that_exits_takes_back_its_end_of_the_open_step() {
    let mut it = roster(Mode::Sync, 2);
    it.end(trainer(1), 1).unwrap();
    it.tell(Request::Exit { trainer: trainer(1), leaves: false, retracts: true });
    it.end(trainer(0), 1).unwrap();
    assert_eq!((it.apply(), it.tell(Request::Admit(again(1)))), (None, Some(Reply::Step(0))));
    it.end(again(1), 1).unwrap();
    assert_eq!(it.closing().unwrap().trainers, [trainer(0), again(1)]);
}

#[test]
fn a_step_waits_for_a_rank_that_takes_pieces() {
    let mut it = roster(Mode::Sync, 2);
    (0..2).for_each(|instance| _ = it.next(trainer(instance), None, false));
    it.end(trainer(1), 1).unwrap();
    it.tell(Request::Exit { trainer: trainer(0), leaves: false, retracts: true });
    assert_eq!((it.apply(), it.tell(Request::Admit(again(0)))), (None, Some(Reply::Step(0))));
}

#[test]
fn a_trainer_that_leaves_counts_only_in_a_step_that_it_has_ended() {
    let mut it = roster(Mode::Sync, 3);
    it.end(trainer(1), 1).unwrap();
    for instance in [1, 2] {
        it.tell(Request::Exit { trainer: trainer(instance), leaves: true, retracts: false });
    }
    it.end(trainer(0), 1).unwrap();
    assert_eq!(it.apply(), Some(vec![0, 1]));
}

#[test]
fn a_new_trainer_joins_the_first_step_that_has_not_closed() {
    let mut it = roster(Mode::Sync, 1);
    it.end(trainer(0), 1).unwrap();
    assert_eq!(it.tell(Request::Admit(trainer(1))), Some(Reply::Step(1)));
    assert_eq!(it.apply(), Some(vec![0]));
    it.end(trainer(0), 2).unwrap();
    assert_eq!(it.apply(), None);
}

#[test]
fn a_dismissed_trainer_ends_its_step_and_is_told_that_it_was_the_last() {
    let mut it = roster(BOUNDED, 2);
    assert_eq!(it.tell(Request::Dismiss(trainer(1))), None);
    assert_eq!(it.end(trainer(1), 1), Ok(Some(Reply::Dismissed(1))));
    assert!(it.tell(Request::Dismiss(trainer(1))).is_some() && it.end(trainer(1), 2).is_err());
}

#[test]
fn bounded_trainers_wait_for_the_slowest_that_is_left() {
    let mut it = roster(BOUNDED, 2);
    assert_eq!([1, 2, 3].map(|n| it.end(trainer(0), n).unwrap().is_some()), [true, true, false]);
    it.tell(Request::Finish(trainer(1)));
    assert_eq!(it.end(trainer(0), 3), Ok(ended(3)));
}

#[test]
fn a_hold_stops_the_steps_that_have_not_closed() {
    let (mut it, hold) = (roster(Mode::Sync, 1), HoldId(1));
    it.end(trainer(0), 1).unwrap();
    assert_eq!((it.hold(hold, 0), it.reached(hold)), (1, Ok(None)));
    assert!(it.apply().is_some());
    it.end(trainer(0), 2).unwrap();
    assert_eq!((it.apply(), it.reached(hold).unwrap().unwrap().step), (None, 1));
    it.release(Some(hold));
    assert!(it.apply().is_some() && it.reached(hold).is_err());
}

#[test]
fn a_switch_begins_with_the_next_step_to_close_however_often_it_is_asked_for() {
    let mut it = roster(Mode::Sync, 1);
    let switch = Switch { number: 2, optimizer: "o".into(), stack: vec![VersionId(1)] };
    it.end(trainer(0), 1).unwrap();
    assert_eq!(it.tell(Request::Switch(switch.clone())), None);
    for (ended, expected) in [(1, None), (2, Some(switch.clone()))] {
        it.end(trainer(0), ended).unwrap();
        assert_eq!(it.closing().unwrap().switch, expected);
        it.apply();
        assert_eq!(it.tell(Request::Switch(switch.clone())), Some(Reply::Step(1)));
    }
}

#[test]
fn the_first_trainer_to_want_a_tensor_in_a_step_initializes_it() {
    let mut it = roster(Mode::Sync, 3);
    let turns = |it: &mut Roster| {
        let by = [Some(0), Some(1), Some(2), None].map(|by| by.map(|by| trainer(by).id));
        by.map(|by| it.tell(Request::AwaitTurn(ParameterId(1), by)))
    };
    let (yes, no) = (Some(Reply::Turn(true)), Some(Reply::Turn(false)));
    assert_eq!(turns(&mut it), [yes.clone(), None, None, None]);
    it.end(trainer(0), 1).unwrap();
    assert_eq!(turns(&mut it), [yes.clone(), yes, None, None]);
    it.tell(Request::Initialized(ParameterId(1)));
    assert_eq!(turns(&mut it), [(); 4].map(|()| no.clone()));
}

#[test]
fn a_repeated_request_gets_the_same_piece() {
    let mut it = roster(Mode::Async, 1);
    assert_eq!([(); 2].map(|()| it.next(trainer(0), None, false)), [piece(0, 0), piece(0, 0)]);
    assert_eq!([(); 2].map(|()| it.next(trainer(0), Some(0), false)), [piece(1, 0), piece(1, 0)]);
    assert_eq!(it.next(trainer(0), Some(1), false), piece(None, 0));
}

#[test]
fn a_piece_comes_back_unless_the_step_of_its_last_push_was_ended() {
    for (has_ended, expected) in [(false, piece(0, 0)), (true, piece(1, 0))] {
        let mut it = roster(Mode::Sync, 2);
        it.next(trainer(0), None, false);
        assert_eq!(it.next(trainer(0), Some(0), true), piece(1, 0));
        if has_ended {
            it.end(trainer(0), 1).unwrap();
        }
        it.tell(Request::Exit { trainer: trainer(0), leaves: false, retracts: false });
        assert_eq!(it.next(trainer(1), None, false), expected);
    }
}

#[test]
fn a_trainer_that_waits_for_a_piece_holds_up_no_step() {
    let mut it = roster(Mode::Sync, 2);
    assert_eq!([0, 1].map(|by| it.next(trainer(by), None, false)), [piece(0, 0), piece(1, 0)]);
    assert_eq!(it.next(trainer(1), Some(1), true), Some(Reply::EndStepFirst));
    [0, 1].into_iter().for_each(|by| _ = it.end(trainer(by), 1));
    assert_eq!((it.apply(), it.next(trainer(1), Some(1), false)), (Some(vec![0, 1]), None));
    it.end(trainer(0), 2).unwrap();
    assert_eq!(it.apply(), Some(vec![0]));
    assert_eq!(
        [0, 1].map(|by| it.next(trainer(by), Some(by.into()), false)),
        [piece(None, 2), piece(None, 2)]
    );
}

#[test]
fn a_dismissed_trainer_ends_its_piece_and_a_finished_one_gets_none() {
    let mut it = roster(Mode::Async, 2);
    it.next(trainer(0), None, false);
    it.tell(Request::Dismiss(trainer(0)));
    assert_eq!(it.end(trainer(0), 1), Ok(ended(0)));
    assert_eq!(it.next(trainer(0), Some(0), false), Some(Reply::Dismissed(1)));
    it.tell(Request::Finish(trainer(1)));
    it.tell(Request::Admit(again(1)));
    assert_eq!(it.next(again(1), None, false), piece(None, 0));
}

#[test]
fn a_save_hands_out_again_the_pieces_that_are_not_finished() {
    let mut it = roster(Mode::Sync, 1);
    it.next(trainer(0), None, false);
    it.next(trainer(0), Some(0), true);
    it.hold(HoldId(1), 0);
    let cursor = it.reached(HoldId(1)).unwrap().unwrap().pieces.remove("data").unwrap();
    assert_eq!((cursor.next, cursor.again), (2, [0, 1].into()));
}

#[test]
fn an_amendment_waits_until_no_trainer_reads_and_leaves_the_step_open() {
    let mut it = roster(Mode::Sync, 3);
    assert_eq!([it.tell(amend(trainer(0), 1)), it.tell(amend(trainer(1), 1))], [None, None]);
    assert!(it.closing().is_none());
    it.end(trainer(2), 1).unwrap();
    assert_eq!(it.closing().unwrap().amendment.as_ref().unwrap().shares.len(), 2);

    // No checkpoint, no reader and no new trainer meets it half applied.
    it.hold(HoldId(1), 0);
    assert_eq!(it.reached(HoldId(1)), Ok(None));
    assert_eq!([it.tell(Request::Revision), it.tell(Request::AwaitStep(0))], [None, None]);
    it.apply();
    let position = it.reached(HoldId(1)).unwrap().unwrap();
    assert_eq!((position.step, position.amendments), (0, 1));
    it.release(None);

    // The same request again changes nothing, and one from a trainer that has died does not count.
    assert_eq!((it.tell(amend(trainer(0), 1)), it.apply()), (Some(Reply::Step(0)), None));
    it.tell(amend(trainer(0), 2));
    it.tell(Request::Admit(again(0)));
    it.end(trainer(1), 1).unwrap();
    it.end(again(0), 1).unwrap();
    assert_eq!(
        (it.apply(), it.tell(Request::Revision)),
        (Some(vec![0, 1, 2]), Some(Reply::Step(2)))
    );
}
