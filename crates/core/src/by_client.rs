//! One value for each client.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::ids::ClientId;

#[derive(Serialize, Deserialize)]
pub struct ByClient<T>(Vec<Option<(ClientId, T)>>);

impl<T> Default for ByClient<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByClient<T> {
    pub fn insert(&mut self, client: ClientId, value: T) {
        self.0.resize_with(self.0.len().max(client.slot() + 1), || None);
        self.0[client.slot()] = Some((client, value));
    }

    pub fn remove(&mut self, client: ClientId) -> Option<T> {
        Some(self.0.get_mut(client.slot())?.take()?.1)
    }

    #[inline]
    pub fn get(&self, client: ClientId) -> Option<&T> {
        Some(&self.0.get(client.slot())?.as_ref()?.1)
    }

    #[inline]
    pub fn get_mut(&mut self, client: ClientId) -> Option<&mut T> {
        Some(&mut self.0.get_mut(client.slot())?.as_mut()?.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &T)> {
        self.0.iter().flatten().map(|(client, value)| (*client, value))
    }
}

impl<T> Index<ClientId> for ByClient<T> {
    type Output = T;

    #[inline]
    fn index(&self, client: ClientId) -> &T {
        self.get(client).expect("the client is known")
    }
}

impl<T> IndexMut<ClientId> for ByClient<T> {
    #[inline]
    fn index_mut(&mut self, client: ClientId) -> &mut T {
        self.get_mut(client).expect("the client is known")
    }
}
