use sateen_model::Learner;

use super::*;

/// One shard's logs on four servers, with the entries that each has read.
#[derive(Default)]
struct Servers {
    logs: [Log; 4],
    read: [Vec<u8>; 4],
}

fn id(server: usize) -> ServerId {
    ServerId(server as u64)
}

fn holders(copies: &[usize], term: u64) -> Holders {
    Holders { copies: copies.iter().copied().map(id).collect(), term: Epoch(term), learner: None }
}

fn teaching(copies: &[usize], learner: usize, since: u64) -> Holders {
    let learner = Some(Learner { server: id(learner), since: Epoch(since) });
    Holders { learner, ..holders(copies, 1) }
}

impl Servers {
    /// The first of `copies` serves.
    fn new(copies: &[usize]) -> Self {
        let mut it = Self::default();
        it.show(&[0, 1, 2, 3], &holders(copies, 1));
        copies[1..].iter().for_each(|&backup| it.send(backup, copies[0]).unwrap());
        it
    }

    fn show(&mut self, to: &[usize], holders: &Holders) {
        for &server in to {
            if self.logs[server].follow(id(server), holders) {
                self.read[server].clear();
            }
        }
    }

    fn write(&mut self, owner: usize, entry: u8) -> Receipt {
        self.logs[owner].append(&[entry], false);
        self.logs[owner].receipt()
    }

    /// The whole shard, as one entry.
    fn copy_to_learner(&mut self, owner: usize, entry: u8) {
        assert!(self.logs[owner].is_lesson_due() && self.logs[owner].begin_learner_copy());
        self.logs[owner].append(&[entry], true);
        self.logs[owner].end_lesson();
    }

    /// False if there was nothing to send.
    fn send_once(&mut self, from: usize, to: usize, limit: usize) -> Result<bool, Refusal> {
        let Some(append) = self.logs[from].outgoing(id(to), limit) else { return Ok(false) };
        let lent = append.with(&append.bytes);
        self.logs[to].receive(id(from), &lent)?;
        self.read[to].extend(self.logs[to].unread(&lent).concat());
        let extent = self.logs[to].answer(id(from), &lent);
        self.logs[from].acknowledged(id(to), append.term, extent);
        Ok(true)
    }

    fn send(&mut self, from: usize, to: usize) -> Result<(), Refusal> {
        for _ in 0..100 {
            if !self.send_once(from, to, 7)? {
                return Ok(());
            }
        }
        panic!("server {to} never catches up");
    }
}

#[test]
fn a_write_is_safe_once_every_backup_has_it_or_is_dropped() {
    let mut it = Servers::new(&[0, 1, 2]);
    let receipt = it.write(0, 1);
    it.send(0, 1).unwrap();
    assert_eq!((it.logs[0].is_safe(&receipt), &it.read[1][..]), (Ok(false), &[1][..]));
    it.show(&[0], &holders(&[0, 1], 1));
    assert_eq!((it.logs[0].is_safe(&receipt), it.logs[0].bytes.len()), (Ok(true), 0));
}

#[test]
fn an_append_that_comes_twice_is_read_once() {
    let mut it = Servers::new(&[0, 1]);
    it.write(0, 1);
    let late = it.logs[0].outgoing(id(1), usize::MAX).unwrap();
    it.write(0, 2);
    it.send(0, 1).unwrap();
    let late = late.with(&late.bytes);
    it.logs[1].receive(id(0), &late).unwrap();
    assert_eq!((it.logs[1].unread(&late).len(), &it.read[1][..]), (0, &[1, 2][..]));
}

#[test]
fn an_owner_that_was_superseded_can_make_nothing_safe() {
    let mut it = Servers::new(&[0, 1]);
    it.show(&[1], &holders(&[1], 2));
    let receipt = it.write(0, 1);
    assert_eq!((it.send(0, 1), it.logs[0].is_safe(&receipt)), (Err(Refusal::StaleMap), Ok(false)));
    it.show(&[0], &holders(&[1], 2));
    assert_eq!(it.logs[0].is_safe(&receipt), Err(Refusal::StaleMap));
}

#[test]
fn a_new_owner_serves_once_it_has_all_that_any_backup_has() {
    let mut it = Servers::new(&[0, 1, 2, 3]);
    it.write(0, 1);
    it.send(0, 2).unwrap();
    it.show(&[1, 2, 3], &holders(&[1, 2, 3], 2));
    it.send(3, 1).unwrap();
    assert_eq!(it.logs[1].is_serving(), Ok(false));
    it.send(2, 1).unwrap();
    it.send(1, 3).unwrap();
    assert_eq!(
        (it.logs[1].is_serving(), &it.read[1..]),
        (Ok(true), &[vec![1], vec![1], vec![1]][..])
    );
}

#[test]
fn half_an_entry_of_a_dead_owner_gives_way_to_the_next_one() {
    let mut it = Servers::new(&[0, 1, 2]);
    it.logs[0].append(&[1, 1], false);
    it.send_once(0, 2, HEAD_BYTES + 1).unwrap();
    it.show(&[1, 2], &holders(&[1, 2], 2));
    it.send(2, 1).unwrap();
    it.write(1, 2);
    it.send(1, 2).unwrap();
    assert_eq!(it.read[2], [2]);
}

#[test]
fn a_learner_is_taught_once_all_have_its_lesson_and_then_holds_up_writes() {
    let mut it = Servers::new(&[0, 1]);
    it.show(&[0, 1, 2], &teaching(&[0, 1], 2, 2));
    it.copy_to_learner(0, 9);
    it.send(0, 2).unwrap();
    assert_eq!(it.logs[0].caught_up(), None);
    let receipt = it.write(0, 1);
    it.send(0, 1).unwrap();
    assert_eq!((it.logs[0].caught_up(), it.logs[0].is_safe(&receipt)), (Some(Epoch(2)), Ok(false)));
    // It may hear that it is a backup before its owner does.
    it.show(&[2], &holders(&[0, 1, 2], 1));
    it.send(0, 2).unwrap();
    assert_eq!(it.read[1..3], [vec![1], vec![9, 1]]);
}

#[test]
fn a_backup_that_has_not_heard_that_it_was_dropped_takes_no_lesson() {
    let mut it = Servers::new(&[0, 1]);
    it.show(&[0], &holders(&[0], 1));
    it.show(&[0], &teaching(&[0], 1, 3));
    it.copy_to_learner(0, 9);
    assert_eq!((it.send(0, 1), it.logs[0].caught_up()), (Err(Refusal::StaleMap), None));
    it.show(&[1], &teaching(&[0], 1, 3));
    it.send(0, 1).unwrap();
    assert_eq!((it.logs[0].caught_up(), &it.read[1][..]), (Some(Epoch(3)), &[9][..]));
}
