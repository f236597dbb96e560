//! Reading a run of a case's entries for a caller, a page at a time. The lock is held only to plan each page.

use caseledger_ledger::{Core, ReadPlan};
use caseledger_shared::{
    chain::{ActorId, CaseId, Entry, Position},
    refusal,
    refusal::{Reason, Result},
};

use crate::runtime::Node;

/// How much one message of entries holds, or one entry if that is more. As `Struct`s they still fit in 4 MiB.
const PAGE_BYTES: usize = 256 << 10;

pub struct Pages<'a, C> {
    node: &'a Node<C>,
    case: CaseId,
    actor: &'a ActorId,
    after: i32,
    through: i32,
    /// Of the history that the pages so far were of.
    generation: Option<u32>,
}

impl<'a, C: Core> Pages<'a, C> {
    /// The entries after `after` and up to `through`, as far as `actor` may see them.
    pub fn new(node: &'a Node<C>, case: CaseId, actor: &'a ActorId, after: i32, through: i32) -> Self {
        Self { node, case, actor, after, through, generation: None }
    }

    /// For a caller that has already looked at the case, and must not be given another history of it.
    pub fn of_generation(self, generation: u32) -> Self {
        Self { generation: Some(generation), ..self }
    }

    /// Whether the pages so far have reached `index`.
    pub fn have_reached(&self, index: i32) -> bool {
        self.after >= index
    }

    /// The next page, which is durable, and the actor's cut-off. The page is empty if there is nothing more for now.
    pub async fn next(&mut self) -> Result<(ReadPlan, Position)> {
        let replaced =
            || refusal!(HistoryReplaced, "a repair has replaced entries of this case; replay it from the start");
        let page = self.node.read(|core, _| {
            let mut view = match core.view(self.case, self.actor) {
                Err(refusal) if refusal.reason == Reason::CaseNotFound && self.generation.is_some() => {
                    return Err(replaced());
                }
                view => view?,
            };
            if *self.generation.get_or_insert(view.generation()) != view.generation() {
                return Err(replaced());
            }
            Ok((view.plan(self.after, self.through, PAGE_BYTES)?, view.cut_off()))
        });
        let (plan, cut_off) = page.await?;
        self.after = plan.through();
        Ok((plan, cut_off))
    }

    /// Gives `take` one entry after another, until it returns false or there is none left.
    pub async fn take_while(mut self, mut take: impl FnMut(Entry) -> bool) -> Result<()> {
        while !self.have_reached(self.through) {
            let (plan, _) = self.next().await?;
            if plan.is_empty() {
                break;
            }
            for entry in self.node.read_each(plan) {
                if !take(entry?) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
