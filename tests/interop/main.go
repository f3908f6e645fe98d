// Command interop is a Temporal worker that speaks the Go lock protocol and knows nothing of
// temporal-threads. It stands for the Go jobs that must work unchanged against our lock workflow.
package main

import (
	"flag"
	"log"
	"log/slog"
	"os"

	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

const (
	requestSignal   = "request-lock-event"
	acquireSignal   = "acquire-lock-event"
	releaseArgument = "releaseLock"
)

var lockTypes = []string{"MutexWorkflow", "mutexWorkflow", "perf.mutex-lock"}

func main() {
	address := flag.String("address", "", "the Temporal server")
	callerQueue := flag.String("callers", "", "run the calling workflows on this task queue")
	lockQueue := flag.String("lock-task-queue", "mutex", "where lock workflows run")
	host := flag.Bool("host", false, "serve the lock task queue with the plain lock")
	sharedQueue := flag.String("shared", "",
		"run the calling workflows and the plain lock in one worker on this task queue")
	linger := flag.Duration("linger", 0, "how long the plain lock stays when idle")
	flag.Parse()
	if *address == "" {
		log.Fatal("-address is needed")
	}

	warnings := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})
	temporal, err := client.Dial(client.Options{
		HostPort: *address,
		Logger:   sdklog.NewStructuredLogger(slog.New(warnings)),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer temporal.Close()

	var workers []worker.Worker
	if *callerQueue != "" {
		w := worker.New(temporal, *callerQueue, worker.Options{})
		c := &callers{temporal: temporal, lockQueue: *lockQueue}
		w.RegisterWorkflowWithOptions(c.job, workflow.RegisterOptions{Name: "GoJob"})
		w.RegisterWorkflowWithOptions(c.contend, workflow.RegisterOptions{Name: "GoCaller"})
		workers = append(workers, w)
	}
	if *sharedQueue != "" {
		// This is the layout of Temporal's mutex sample, which also gives its lock a retry policy.
		w := worker.New(temporal, *sharedQueue, worker.Options{})
		c := &callers{temporal: temporal, lockQueue: *lockQueue, lockAttempts: 5}
		w.RegisterWorkflowWithOptions(c.job, workflow.RegisterOptions{Name: "GoJob"})
		w.RegisterWorkflowWithOptions(plainLock{}.run, workflow.RegisterOptions{Name: lockTypes[0]})
		workers = append(workers, w)
	}
	if *host {
		w := worker.New(temporal, *lockQueue, worker.Options{LocalActivityWorkerOnly: true})
		for _, name := range lockTypes {
			w.RegisterWorkflowWithOptions(plainLock{*linger}.run, workflow.RegisterOptions{Name: name})
		}
		workers = append(workers, w)
	}
	for _, w := range workers {
		if err := w.Start(); err != nil {
			log.Fatal(err)
		}
		defer w.Stop()
	}
	<-worker.InterruptCh()
}
