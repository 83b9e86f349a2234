//! The work of one worker that no client owns: fills, and requests whose answer only the store wants.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pagepass_http::Status;

use super::Store;
use super::fill::Fill;
use super::lead::{Lead, Plan, Verdict};
use crate::cmd::serve::origin::Host;
use crate::daemon::reactor::{Table, Token, Waker};

/// The lane of the tokens that belong to [`Tasks`].
pub const LANE: u8 = 2;
/// With more tasks than this, a worker drops those that no client waits for.
const CROWD: usize = 512;

thread_local! {
    /// What this worker's clients have left behind in this turn.
    static LEFT: RefCell<Vec<Task>> = const { RefCell::new(Vec::new()) };
}

pub(super) enum Task {
    Lead(Box<Lead>),
    Fill(Box<Fill>),
}

/// Work that any thread may ask for, and that the workers take in turn.
#[derive(Default)]
pub struct Orders(Mutex<OrderBook>);

#[derive(Default)]
struct OrderBook {
    waiting: Vec<Order>,
    workers: Vec<Waker>,
    turn: usize,
}

pub(super) enum Order {
    Refresh(Box<Plan>),
    Fill(Box<dyn FnOnce() -> Fill + Send>),
}

pub struct Tasks {
    store: Option<&'static Store>,
    tasks: Table<Option<Task>>,
}

/// Hands a task to this thread's worker.
pub(super) fn leave(task: Task) {
    // A thread that is ending has no worker.
    let _ = LEFT.try_with(|left| left.borrow_mut().push(task));
}

impl Orders {
    pub(super) fn place(&self, order: Order) {
        let mut book = self.lock();
        book.waiting.push(order);
        book.turn = (book.turn + 1) % book.workers.len().max(1);
        book.workers.get(book.turn).into_iter().for_each(|wake| wake());
    }

    fn lock(&self) -> MutexGuard<'_, OrderBook> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store {
    /// Carries out `plan` while its client is answered from a stale entry.
    pub fn refresh(&self, plan: Box<Plan>) {
        self.orders.place(Order::Refresh(plan));
    }
}

impl Tasks {
    /// `waker` makes one for a token.
    pub fn new(store: Option<&'static Store>, waker: impl FnOnce(Token) -> Waker) -> Self {
        if let Some(store) = store {
            store.orders.lock().workers.push(waker(Self::orders()));
        }
        Self { store, tasks: Table::new() }
    }

    fn orders() -> Token {
        Token::fixed(0).with_lane(LANE)
    }

    /// Takes an event of a token in [`LANE`].
    pub fn wake(&mut self, token: Token, host: &mut impl Host) {
        if let Some(store) = self.store.filter(|_| token == Self::orders()) {
            let orders = std::mem::take(&mut store.orders.lock().waiting);
            for order in orders {
                let task = match order {
                    Order::Refresh(plan) => {
                        Task::Lead(Box::new(Lead::new(*plan, token, host.reactor().now())))
                    }
                    Order::Fill(make) => Task::Fill(Box::new(make())),
                };
                self.add(task, host);
            }
            return;
        }
        let is_crowded = self.tasks.len() > CROWD;
        let Some(place) = self.tasks.get_mut(token) else { return };
        *place = place.take().and_then(|task| task.drive(token, is_crowded, host));
        if place.is_none() {
            self.tasks.remove(token);
        }
    }

    /// Takes on what clients have left. Call it before the loop waits.
    pub fn collect(&mut self, host: &mut impl Host) {
        if self.store.is_some() {
            LEFT.take().into_iter().for_each(|task| self.add(task, host));
        }
    }

    /// Lets every task look at the clock.
    pub fn tick(&mut self, host: &mut impl Host) {
        self.tasks.iter_mut().for_each(|(token, _)| host.reactor().again(token.with_lane(LANE)));
    }

    fn add(&mut self, mut task: Task, host: &mut impl Host) {
        let token = self.tasks.insert(None).with_lane(LANE);
        match &mut task {
            Task::Lead(lead) => lead.set_owner(token),
            Task::Fill(fill) => fill.set_owner(token),
        }
        self.tasks.get_mut(token).into_iter().zip([task]).for_each(|(it, task)| *it = Some(task));
        host.reactor().again(token);
    }
}

impl Task {
    /// Returns what is left to do.
    fn drive(self, token: Token, is_crowded: bool, host: &mut impl Host) -> Option<Self> {
        let mut lead = match self {
            Self::Fill(mut fill) => {
                return fill.drive(token, is_crowded, host).then_some(Self::Fill(fill));
            }
            Self::Lead(_) if is_crowded => return None,
            Self::Lead(lead) => lead,
        };
        loop {
            match lead.advance(host) {
                Verdict::Wait => return Some(Self::Lead(lead)),
                Verdict::Pass(head, _) if head.status < Status::OK => {}
                Verdict::Answer(_, Some((mut fill, coming))) => {
                    fill.adopt(lead.fetch, coming);
                    return Self::Fill(fill).drive(token, is_crowded, host);
                }
                Verdict::Fail(fault) => {
                    lead.fetch.exchange.report(&fault, |_| {});
                    return None;
                }
                _ => return None,
            }
        }
    }
}
