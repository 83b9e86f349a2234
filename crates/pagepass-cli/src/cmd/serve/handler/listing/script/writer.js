// Starts what a site with users or uploads adds, and shows the buttons that this visitor can use.

import { makeFolder, remove, rename, share } from "./actions.js";
import { onClick, reveal, write } from "./dom.js";
import { folder } from "./folder.js";
import { startIntake } from "./intake.js";
import { startQueue } from "./queue.js";
import { request, signIn, signOut } from "./server.js";
import { selection } from "./table.js";
import { takesOneFile } from "./transfer.js";

function showControls() {
  const { user, hasAccounts, mayWrite, mayShare, maxUpload, isDropBox } = folder.state;
  // One who is not signed in yet may turn out to be a writer.
  const uploads = mayWrite || (maxUpload !== null && hasAccounts && !user);
  write("user", user ?? "");
  reveal({
    "sign-in": hasAccounts && !user,
    "sign-out": user,
    upload: uploads,
    "upload-folder": uploads && !takesOneFile(),
    "new-folder": mayWrite && !isDropBox,
    "share-folder": mayShare,
    "drop-box": isDropBox,
  });
}

showControls();
folder.events.addEventListener("change", showControls);
startQueue();
startIntake();
onClick("sign-in", signIn);
onClick("sign-out", signOut);
onClick("new-folder", makeFolder);
onClick("share-folder", () => share("this folder", "./"));
onClick("share", () => share(selection()[0].name, selection()[0].url));
onClick("rename", () => rename(selection()[0]));
onClick("delete", () => remove(selection()));

// A writer whom the browser's own box signed in needs a session too, to see past an index.html.
if (folder.state.user && folder.state.mayWrite && !folder.state.hasSession) request("POST", "./?sign-in").catch(() => {});
