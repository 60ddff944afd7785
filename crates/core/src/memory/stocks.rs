//! Blocks loaned ahead, so that a steady producer never asks for one.

use std::collections::VecDeque;

use brokerd_protocol::limits::{MAX_STOCKS, MAX_WINDOW};
use brokerd_protocol::{Block, Event};
use serde::{Deserialize, Serialize};

use crate::allocator::size_class;
use crate::table::{ClientId, ObjectId};
use crate::tickets::Tickets;
use crate::{Broker, Host};

/// About how much a stock holds. More would only spread the stream over colder memory.
const STOCK_BYTES: u64 = 4 << 20;

/// A block this large is loaned ahead only just after one was freed, which may still be in the cache.
pub(super) fn is_huge(size: u64) -> bool {
    size > STOCK_BYTES / 2
}

/// One client's spare blocks of one size.
#[derive(Serialize, Deserialize)]
pub struct Stock {
    tickets: Tickets,
    pub spares: VecDeque<ObjectId>,
    /// How many to keep. It doubles whenever the client has to ask after all.
    depth: u64,
    /// Whether it has been drawn on since the last tidy.
    pub active: bool,
}

impl<H: Host> Broker<H> {
    /// A client had to ask for a block of `len` bytes. From the second time, it gets spares.
    pub(super) fn note_demand(&mut self, id: ClientId, len: u64) {
        let (client, size) = (&mut self.state.clients[id], size_class(len, 8));
        if let Some(stock) = client.stocks.get_mut(&size) {
            stock.depth = (2 * stock.depth).max(2).min((STOCK_BYTES / size).clamp(1, MAX_WINDOW));
            stock.active = true;
            self.settle_stocks(id);
        } else if client.peer.rings && client.stocks.len() < MAX_STOCKS {
            let tickets = client.words.open(&mut self.host, id);
            client
                .stocks
                .insert(size, Stock { tickets, spares: VecDeque::new(), depth: 0, active: true });
            self.state.with_stocks.insert(id);
        }
    }

    /// Turns the spares that a client has taken into loans, and replaces them.
    pub(crate) fn settle_stocks(&mut self, client: ClientId) {
        self.settle_and_restock(client, |size| !is_huge(size));
    }

    /// Passes a huge block that has just been freed on to whoever streams that size.
    pub(crate) fn recycle(&mut self, freed: u64) {
        for client in self.state.with_stocks.clone() {
            self.settle_and_restock(client, |size| size == size_class(freed, 8));
        }
    }

    fn settle_and_restock(&mut self, client: ClientId, restocks: impl Fn(u64) -> bool) {
        let mut sizes = 0..;
        while let Some((&size, stock)) = self.state.clients[client].stocks.range_mut(sizes).next() {
            let taken = stock.tickets.settle(&mut self.host, false);
            stock.active |= taken > 0;
            for _ in 0..taken {
                if let Some(id) = self.pop_spare(client, size) {
                    self.lend(client, id, size);
                }
            }
            if restocks(size) {
                self.restock(client, size);
            }
            sizes = size + 1..;
        }
    }

    fn pop_spare(&mut self, client: ClientId, size: u64) -> Option<ObjectId> {
        let id = self.state.clients[client].stocks.get_mut(&size)?.spares.pop_front()?;
        self.state.memory.ahead -= size;
        Some(id)
    }

    fn restock(&mut self, client: ClientId, size: u64) {
        let (stock, payer) = (&self.state.clients[client].stocks[&size], self.payer(client));
        for _ in stock.spares.len() as u64..stock.depth {
            if self.state.memory.room_ahead_for(payer) < size {
                break;
            }
            let Some(id) = self.allocate(size) else { break };
            self.state.memory.ahead += size;
            self.state.memory.accounts.charge_object(payer, id, size);
            let block = Block { len: size, ..self.block(id) };
            if let Some(stock) = self.state.clients[client].stocks.get_mut(&size) {
                stock.spares.push_back(id);
                self.host.send(client, 0, &Event::Spare { block, ticket: stock.tickets.issue(1) });
            }
        }
        self.trim_to_budget();
    }

    /// Ends the stocks of a client that `chosen` picks.
    pub(crate) fn take_back_stocks(
        &mut self,
        client: ClientId,
        mut chosen: impl FnMut(&mut Stock) -> bool,
    ) {
        let stocks = self.state.clients[client].stocks.iter_mut();
        let sizes: Vec<u64> =
            stocks.filter_map(|(&size, stock)| chosen(stock).then_some(size)).collect();
        for size in sizes {
            let Some(mut stock) = self.state.clients[client].stocks.remove(&size) else { continue };
            let taken = stock.tickets.take_back(&mut self.host);
            self.state.clients[client].words.close(&stock.tickets);
            for (position, id) in (0..).zip(stock.spares) {
                self.state.memory.ahead -= size;
                if position < taken { self.lend(client, id, size) } else { self.free_object(id) }
            }
        }
        if self.state.clients[client].stocks.is_empty() {
            self.state.with_stocks.remove(&client);
        }
    }
}
