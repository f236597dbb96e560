//! What people read of a case, worded once for the command and the page.
//!
//! [`timeline`] says what an entry did, [`words`] how a case and its participants stand, and [`effects`] whom an act
//! would cut off or let in. All of it is pure, and works on what the API returns, so it can show nothing that the
//! caller may not see.
//!
//! It leaves out layout and escaping. Its texts hold users' words, which whoever shows them must escape.

pub mod effects;
pub mod timeline;
pub mod words;
