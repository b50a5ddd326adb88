package main

import (
	"context"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kgo"
)

// restarting runs an attempt again whenever it fails, as a supervisor would.
func restarting(attempt func() error) {
	for {
		fmt.Println("restarting after", attempt())
		time.Sleep(100 * time.Millisecond)
	}
}

func franzTransform(job job) {
	ctx := context.Background()
	restarting(func() error {
		session, err := kgo.NewGroupTransactSession(
			kgo.SeedBrokers(job.brokers...), kgo.TransactionalID(job.topic), kgo.DefaultProduceTopic(job.topic+"-out"),
			kgo.ConsumerGroup(job.topic), kgo.ConsumeTopics(job.topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		)
		must(err)
		defer session.Close()
		for round := 1; ; round++ {
			fetches := session.PollFetches(ctx)
			if err := session.Begin(); err != nil {
				return err
			}
			var copies []*kgo.Record
			fetches.EachRecord(func(in *kgo.Record) { copies = append(copies, &kgo.Record{Key: in.Key, Value: in.Value}) })
			isStored := session.ProduceSync(ctx, copies...).FirstErr() == nil
			// After an abort, the session goes back to the committed offsets.
			if _, err := session.End(ctx, kgo.TransactionEndTry(isStored && round%5 != 0)); err != nil {
				return err
			}
		}
	})
}

// saramaCopier copies all of a member's partitions with one producer, so its claims take turns.
type saramaCopier struct {
	topic    string
	producer sarama.SyncProducer
	turn     chan int
	fail     context.CancelCauseFunc
}

func (saramaCopier) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaCopier) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (copier saramaCopier) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for first := range claim.Messages() {
		records := []*sarama.ConsumerMessage{first}
		for range len(claim.Messages()) {
			records = append(records, <-claim.Messages())
		}
		round := <-copier.turn
		err := session.Context().Err()
		if err == nil && round%5 == 0 {
			err = copier.transact(records, copier.producer.AbortTxn)
		}
		if err == nil {
			err = copier.transact(records, copier.producer.CommitTxn)
		}
		if err != nil {
			copier.fail(err)
		}
		copier.turn <- round + 1
		if err != nil {
			return err
		}
	}
	return nil
}

func (copier saramaCopier) transact(records []*sarama.ConsumerMessage, end func() error) error {
	var copies []*sarama.ProducerMessage
	for _, in := range records {
		key, value := sarama.ByteEncoder(in.Key), sarama.ByteEncoder(in.Value)
		copies = append(copies, &sarama.ProducerMessage{Topic: copier.topic + "-out", Key: key, Value: value})
	}
	if err := copier.producer.BeginTxn(); err != nil {
		return err
	}
	if err := copier.producer.SendMessages(copies); err != nil {
		return err
	}
	if err := copier.producer.AddMessageToTxn(records[len(records)-1], copier.topic, nil); err != nil {
		return err
	}
	return end()
}

func saramaTransform(job job) {
	job.options["idempotent"] = "true"
	config := saramaConfig(job)
	config.Producer.Return.Successes = true
	config.Producer.Transaction.ID = job.topic
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	config.Consumer.Offsets.AutoCommit.Enable = false
	restarting(func() error {
		producer, err := sarama.NewSyncProducer(job.brokers, config)
		if err != nil {
			return err
		}
		defer producer.Close()
		group, err := sarama.NewConsumerGroup(job.brokers, job.topic, config)
		if err != nil {
			return err
		}
		defer group.Close()
		ctx, fail := context.WithCancelCause(context.Background())
		defer fail(nil)
		copier := saramaCopier{job.topic, producer, make(chan int, 1), fail}
		copier.turn <- 1
		for ctx.Err() == nil {
			if err := group.Consume(ctx, []string{job.topic}, copier); err != nil {
				fail(err)
			}
		}
		return context.Cause(ctx)
	})
}
